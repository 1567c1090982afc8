import bz2
import gzip
import json
import lzma
import textwrap
import tracemalloc
import unicodedata
from typing import get_args

import pyarrow
import pyarrow.parquet
import pytest

import bertjax as bj
from bertjax.config.settings import Format
from bertjax.data.text.markup import MARKUPS
from tests.helpers import toy_text

LAYOUT = "The cat sat.\nIt was warm.\n\nA dog ran.\nIt was fast!\nWas it?\n\nBirds sing.\nSo do we.\n"
PARAGRAPHS = [
    "Dr. Smith went down to the river early in the morning, as he did on most days. He found it very high.",
    "Nobody had seen so much water for years, and all the town came to look. They stayed till dusk.",
]
WIKI = """<doc id="1" url="https://example.org/?curid=1" title="AT&amp;T">
AT&T

It sells phones &amp; more.<br>It is old.

It is large.
</doc>
<doc id="2" url="https://example.org/?curid=2" title="Empty">
Empty


</doc>
<doc id="3" url="https://example.org/?curid=3" title="Cat">
Cat

A cat is <nowiki>small</nowiki>.
</doc>
"""
WIKITEXT = """ \n = Cats = \n \n A well @-@ fed cat weighs 4 @.@ 5 kg . It sleeps . \n \n = = Sums = = \n
 Two and two \n = four = \n is true . \n \n \n = Dogs = \n \n Dogs bark . \n"""
AOZORA = """猫の話

-------------------------------------------------------
【テキスト中に現れる記号について】

《》：ルビ
-------------------------------------------------------

［＃５字下げ］一［＃「一」は中見出し］

　黒い｜子猫《こねこ》が目を※［＃「目＋爭」、第3水準1-88-85］《みは》った。※［＃「木＋于」、U+6745、40-8］がある。

底本：「猫」
入力：有志
"""
MARKDOWN = """---
title: Hidden
---
# The *cat*

It sat on [the mat](https://example.org/mat) and
looked **very** pleased. <!-- a note -->

![A photo](cat.png)

- One &amp; `two`

```python
purr()
```

| Name | Age |
| --- | --- |
| Tom | 3 |
"""
ZSTD = pyarrow.Codec("zstd")


@pytest.fixture
def read(tmp_path):
    """Prepares one file, and returns its documents as lists of sentences."""

    def read(content, name="text.txt", **settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (folder / "valid.txt").write_text("a", settings.get("encoding"))
        corpus = bj.prepare(folder / name, valid=folder / "valid.txt", out=folder / "corpus", **settings)
        split = corpus.train
        return [
            [
                corpus.tokenizer.decode(split.tokens[slice(*split.sentences[n : n + 2])])
                for n in range(*document)
            ]
            for document in split.documents
        ]

    return read


def test_original_bert_layout_has_a_document_per_block(read, messages):
    assert read(LAYOUT) == [
        ["the cat sat.", "it was warm."],
        ["a dog ran.", "it was fast!", "was it?"],
        ["birds sing.", "so do we."],
    ]
    assert "a document per block" in messages()


@pytest.mark.parametrize("width", [1000, 40, 72])
def test_prose_is_one_document_however_it_is_wrapped(read, messages, width):
    sentences = [
        f"{sentence.lower().removesuffix('.')}." for p in PARAGRAPHS for sentence in p.rsplit(". ", 1)
    ]
    assert read("\n\n".join(textwrap.fill(paragraph, width) for paragraph in PARAGRAPHS)) == [sentences]
    assert "a document per file" in messages()


def test_wikiextractor_articles_lose_their_markup_and_empty_ones_are_dropped(read):
    assert read(WIKI) == [["it sells phones & more.", "it is old.", "it is large."], ["a cat is small."]]


@pytest.mark.parametrize(("unit", "sizes"), [("file", [7]), ("block", [2, 3, 2]), ("line", [1] * 7)])
def test_documents_flag_overrides_the_reading(read, unit, sizes):
    assert [len(document) for document in read(LAYOUT, documents=unit)] == sizes


@pytest.mark.parametrize(
    "text",
    [LAYOUT, WIKI, WIKITEXT, AOZORA, textwrap.fill(PARAGRAPHS[0], 30) + "\n\n" + PARAGRAPHS[1]],
    ids=range(5),
)
def test_how_a_file_was_saved_changes_nothing(read, text):
    clean = read(text)
    for saved in (
        "\ufeff" + text,
        text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        text.replace("\n", "  \n"),
        "\n\n" + text.replace("\n\n", "\n\n \t\n\n"),
        text.rstrip(),
    ):
        assert read(saved) == clean
    for suffix, module in ("gz", gzip), ("GZ", gzip), ("bz2", bz2), ("xz", lzma), ("zst", ZSTD):
        assert read(bytes(module.compress(text.encode())), f"text.{suffix}") == clean
    assert read(text.encode("utf-16"), encoding="utf-16") == clean


def test_decomposed_accents_and_a_stray_nul_change_nothing(read):
    text = LAYOUT + "Un café, が, 한."
    assert read(unicodedata.normalize("NFD", text)) == read(text.replace("dog", "d\0og")) == read(text)


@pytest.mark.parametrize("settings", [{}, {"format": "wikitext"}])
def test_wikitext_has_a_document_per_article_as_a_file_or_as_rows(read, settings):
    expected = [
        ["a well - fed cat weighs 4. 5 kg.", "it sleeps.", "two and two", "= four =", "is true."],
        ["dogs bark."],
    ]
    rows = "\n".join(json.dumps({"text": line.strip() and line}) for line in WIKITEXT.splitlines(True))
    assert read(WIKITEXT, **settings) == read(rows, "a.jsonl", **settings) == expected
    assert read(" = Cats = \n They purr . \n = Dogs = \n They bark . ", **settings) == [
        ["they purr."],
        ["they bark."],
    ]


def test_aozora_loses_ruby_notes_legend_and_colophon_and_gains_rare_characters(read):
    (sentences,) = read(AOZORA.encode("shift_jis"), encoding="shift_jis", format="aozora")
    assert [sentence.replace(" ", "") for sentence in sentences] == [
        "猫の話",
        "一",
        "黒い子猫が目を睜った。",
        "杅がある。",
    ]


def test_markdown_gives_what_a_reader_sees(read):
    expected = ["the cat", "it sat on the mat and looked very pleased.", "one & two", "purr ( )"]
    assert read(MARKDOWN, "a.md") == [[*expected, "name", "age", "tom", "3"]]
    assert read("\ufeff" + MARKDOWN.replace("\n", "\r\n"), "a.MD") == read(MARKDOWN, format="markdown")
    nested = "".join("  " * depth + "- item\n" for depth in range(30))
    image = f"See ![](data:image/png;base64,{'aB+/' * 200_000}) it.\n\n<style>p {{}}</style>\n\n"
    assert read(image + nested + "\nEnd.", "a.md") == [["see it.", *["item"] * 30, "end."]]
    assert "deep" in " ".join(read("> " * 300 + "Deep.\n\nEnd.", "a.md")[0])


def test_every_markup_can_be_named_as_a_format():
    assert MARKUPS.keys() <= set(get_args(Format))


def test_gutenberg_books_lose_their_header_and_licence(read):
    book = (
        "The Project Gutenberg eBook\n\n*** START OF THE PROJECT GUTENBERG EBOOK A ***\n\n{}\n\n"
        "*** END OF THE PROJECT GUTENBERG EBOOK A ***\n\nThe licence.\n"
    )
    assert read(book.format("A cat.") + book.format("A dog.")) == [["a cat."], ["a dog."]]
    assert len(read(book.format("A cat.") + "A line of another book.\n" * 1000)[1]) == 1001


def test_odd_spaces_do_not_stop_the_sentence_splitter(read, capfd):
    assert read("Vitamine C\u00a0. I\u2009. Then A\u3000.") == read("Vitamine C . I . Then A .")
    assert "panic" not in capfd.readouterr().err


def test_hard_wrapped_japanese_is_joined_without_spaces(read):
    text = "ねこがにわであそんでいるのをみていた。いぬもやってきていっしょにあそびはじめた。"
    assert read("\n".join(textwrap.wrap(text, 7))) == read(text)


def test_each_record_is_a_document_in_any_table(read, tmp_path):
    bodies = ["A cat sat. It was warm.", "", 'A dog, "Rex", ran.\nIt was fast.']
    expected = [["a cat sat.", "it was warm."], ['a dog, " rex ", ran.', "it was fast."]]
    records = [{"id": n, "Text": bodie} for n, bodie in enumerate(bodies)]
    lines = "\n".join(map(json.dumps, records))
    csv = 'My notes\n\nid;Text\r\n0;A cat sat. It was warm.\r\n1;\r\n2;"A dog, ""Rex"", ran.\r\nIt was fast."'
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), parquet := pyarrow.BufferOutputStream())
    for name, content in {
        "a.jsonl": lines,
        "a.json": json.dumps(records, indent=1),
        "wiki_00": lines,
        "a.json.gz": gzip.compress(lines.encode()),
        "a.jsonl.zst": b"".join(
            ZSTD.compress(line.encode(), asbytes=True) for line in lines.splitlines(True)
        ),
        "a.csv": "\ufeff" + csv,
        "a.parquet": parquet.getvalue().to_pybytes(),
    }.items():
        assert read(content, name) == expected, name
    assert read(lines.replace("Text", "prose"), "a.jsonl", text_field="prose") == expected
    assert read("id\tprose\n7\tA cat.\n8\tA dog.", text_field="prose") == [["a cat."], ["a dog."]]
    assert read('{"id": "1", "url": "", "title": "A", "text": "A &amp; B."}', "wiki_00") == [["a & b."]]
    assert read(lines, "a.jsonl", documents="file") == [expected[0] + expected[1]]
    assert read(lines, "a.jsonl", documents="block") == expected


def test_a_file_named_for_its_language_is_text(read):
    assert read(LAYOUT, "train.ar") == read(LAYOUT)


def test_japanese_sentences_are_split(read):
    (sentences,) = read("ねこがいる。「いぬだ。」といった。ほんとう？")
    assert sentences == ["ねこがいる 。", "「 いぬだ 。 」 といった 。", "ほんとう ？"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt holds no text"),
        ("a.txt", b"\xef\xbb\xbf \r\n\n", "a.txt holds no text"),
        ("a.txt", "caf\xe9 au lait".encode("cp1252"), "a.txt is not utf-8.*--encoding"),
        ("a.txt", "猫がいる。".encode("shift_jis"), "a.txt is not utf-8.*--encoding"),
        ("a.txt", LAYOUT.encode("utf-16"), "a.txt is not utf-8.*--encoding"),
        ("a.txt", LAYOUT.encode("utf-16-le"), "a.txt is not utf-8.*--encoding"),
        ("a.gz", gzip.compress(toy_text().encode(), mtime=0)[:-200], "a.gz is damaged"),
        ("a.gz", b"plain text", "a.gz is damaged"),
        ("a.zst", ZSTD.compress(toy_text().encode(), asbytes=True)[:-200], "a.zst is damaged"),
        ("a.jsonl", b'{"words": "Hello."}', "a.jsonl has no obvious column.*--text-field"),
        ("a.jsonl", b'{"text": "Hello."}\n{"title": "Bye."}', "a.jsonl, line 2: the text is missing"),
        ("a.csv", "text\n猫がいる。".encode("shift_jis"), "a.csv is not utf-8.*--encoding"),
        ("a.jsonl", '{"text": "猫"}'.encode("utf-16"), "a.jsonl is not utf-8.*--encoding"),
        ("a.html", b"<p>Hello.</p>", "a.html is not a kind of file"),
    ],
    ids=range(14),
)
def test_unreadable_input_is_named_and_leaves_nothing(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bj.UsageError, match=message):
        bj.prepare(tmp_path / name, out=tmp_path / "corpus")
    assert not (tmp_path / "corpus").exists()


def test_a_huge_line_loses_no_word_and_takes_no_more_memory_than_a_shorter_one(tmp_path):
    peaks = []
    for words in 900_000, 3_600_000:
        (tmp_path / "line.txt").write_text("alpha beta gamma " * (words // 3))
        tracemalloc.start()
        corpus = bj.prepare(tmp_path / "line.txt", out=tmp_path / str(words), vocab_size=40, workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert corpus.train.tokens.tolist() == corpus.tokenizer.encode(["alpha beta gamma"])[0] * (words // 3)
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize(
    ("name", "settings", "documents", "never"),
    [
        ("wikitext-2-raw", {"format": "wikitext"}, 60, ["@ - @", "= ="]),
        ("en-gutenberg", {}, 1, ["gutenberg"]),
        ("ja-wikipedia/valid.txt.gz", {}, 29, []),
        (
            "ja-aozora/valid",
            {"format": "aozora", "encoding": "shift_jis"},
            2,
            ["《", "＃", "｜", "青 空 文 庫"],
        ),
    ],
)
def test_published_layouts_give_their_documents(real_data, tmp_path, name, settings, documents, never):
    corpus = bj.prepare(real_data / "pretrain" / name, out=tmp_path, vocab_size=8192, **settings)
    summary, text = corpus.summary, corpus.tokenizer.decode(corpus.train.tokens)
    cut_in_two = corpus.manifest["held_out"] == "ending"
    assert summary["documents"] + summary["valid_documents"] - cut_in_two == documents
    assert 15 < summary["tokens"] / summary["sentences"] < 50
    assert not [phrase for phrase in never if phrase in text]


def test_a_record_may_count_its_tokens(read):
    assert read('{"text": "A cat.", "tokens": 2}', "a.json") == [["a cat."]]


def test_the_bert_format_needs_no_full_stops(read):
    documents = [[f"line {n} of talk {talk} goes on" for n in range(6)] for talk in range(9)]
    assert read("\n\n".join(map("\n".join, documents)), format="bert") == documents


def test_a_json_row_with_more_cells_than_columns_is_refused(read):
    with pytest.raises(bj.UsageError, match="do not fit its columns"):
        read('{"columns": ["text"], "data": [["A cat,", "and a dog."]]}', "a.json")
