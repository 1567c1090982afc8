import bz2
import gzip
import lzma
import textwrap
import tracemalloc
import unicodedata

import pytest

import bertjax as bj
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
            [corpus.tokenizer.decode(split.tokens[slice(*split.sentences[n : n + 2])]) for n in range(*each)]
            for each in split.documents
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
    sentences = [f"{each.lower().removesuffix('.')}." for p in PARAGRAPHS for each in p.rsplit(". ", 1)]
    assert read("\n\n".join(textwrap.fill(each, width) for each in PARAGRAPHS)) == [sentences]
    assert "a document per file" in messages()


def test_wikiextractor_articles_lose_their_markup_and_empty_ones_are_dropped(read):
    assert read(WIKI) == [["it sells phones & more.", "it is old.", "it is large."], ["a cat is small."]]


@pytest.mark.parametrize(("unit", "sizes"), [("file", [7]), ("block", [2, 3, 2]), ("line", [1] * 7)])
def test_documents_flag_overrides_the_reading(read, unit, sizes):
    assert [len(each) for each in read(LAYOUT, documents=unit)] == sizes


@pytest.mark.parametrize("text", [LAYOUT, WIKI, textwrap.fill(PARAGRAPHS[0], 30) + "\n\n" + PARAGRAPHS[1]])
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
    for suffix, module in ("gz", gzip), ("GZ", gzip), ("bz2", bz2), ("xz", lzma):
        assert read(module.compress(text.encode()), f"text.{suffix}") == clean
    assert read(text.encode("utf-16"), encoding="utf-16") == clean


def test_decomposed_accents_and_a_stray_nul_change_nothing(read):
    text = LAYOUT + "Un café, が, 한."
    assert read(unicodedata.normalize("NFD", text)) == read(text.replace("dog", "d\0og")) == read(text)


def test_japanese_sentences_are_split(read):
    (sentences,) = read("ねこがいる。いぬもいる。")
    assert sentences == ["ねこがいる 。", "いぬもいる 。"]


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
        ("a.jsonl", b'{"text": "Hello."}', "a.jsonl is not plain text"),
        ("wiki_00", b'{"id": "1", "text": "Hello."}', "wiki_00 holds JSON"),
    ],
    ids=range(10),
)
def test_unreadable_input_is_named_and_leaves_nothing(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bj.UsageError, match=message):
        bj.prepare(tmp_path / name, out=tmp_path / "corpus")
    assert not (tmp_path / "corpus").exists()


def test_a_huge_line_loses_no_word_and_takes_no_more_memory_than_a_shorter_one(tmp_path):
    peaks = []
    for words in 300_000, 1_200_000:
        (tmp_path / "line.txt").write_text("alpha beta gamma " * (words // 3))
        tracemalloc.start()
        corpus = bj.prepare(tmp_path / "line.txt", out=tmp_path / str(words), vocab_size=40)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert corpus.train.tokens.tolist() == corpus.tokenizer.encode(["alpha beta gamma"])[0] * (words // 3)
    assert peaks[1] < 1.3 * peaks[0]
