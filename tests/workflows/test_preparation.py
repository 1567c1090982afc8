import json
import shutil

import numpy as np
import pytest

import bertjax as bj
from tests.helpers import files_of, texts, toy_text


def test_whole_documents_are_held_out_and_none_is_lost(corpus):
    train, valid = texts(corpus, corpus.train), texts(corpus, corpus.valid)
    assert sorted(train + valid) == sorted(
        " ".join(document.split()) for document in toy_text().split("\n\n")
    )
    assert 0.02 < corpus.summary["valid_tokens"] / len(corpus.train.tokens) <= 0.05
    assert corpus.summary["documents"] == len(train)
    assert corpus.summary["tokens"] == sum(len(text.split()) + text.count(".") for text in train)


def test_the_end_of_a_single_document_is_held_out(toy_file, tmp_path, messages):
    corpus = bj.prepare(toy_file, out=tmp_path, documents="file")
    assert " ".join(texts(corpus, corpus.train) + texts(corpus, corpus.valid)) == " ".join(toy_text().split())
    assert "one document" in messages()


@pytest.mark.parametrize("books", [1, 2, 4, 8])
def test_a_scrap_beside_books_is_not_all_that_is_held_out(tmp_path, books):
    for book in range(books):
        (tmp_path / f"{book}.txt").write_text(toy_text(seed=book))
    (tmp_path / "README.txt").write_text("Some books.")
    corpus = bj.prepare(tmp_path, out=tmp_path / "out", documents="file")
    assert 200 < corpus.summary["valid_tokens"] < corpus.summary["tokens"] / 4
    assert corpus.summary["tokens"] + corpus.summary["valid_tokens"] == len(corpus.train.tokens)


def test_a_glob_does_not_take_in_the_output(toy_file, tmp_path):
    shutil.copy(toy_file, tmp_path)
    first, second = (bj.prepare(f"{tmp_path}/**/*.*", out=tmp_path / "out") for _ in range(2))
    assert first.fingerprint == second.fingerprint


def test_folders_and_globs_give_each_file_once_and_held_out_files_are_not_trained_on(tmp_path, messages):
    (tmp_path / "deep").mkdir()
    for name in "b.txt", "a.txt", "deep/c.md", "deep/valid.txt":
        (tmp_path / name).write_text(f"This is {name}")
    (tmp_path / ".DS_Store").write_bytes(b"\0\1")
    (tmp_path / "photo.JPG").write_bytes(b"\xff\xd8")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    for _ in range(2):  # The second time, the corpus itself is in the folder.
        corpus = bj.prepare(
            [tmp_path, f"{tmp_path}/*.txt"], valid=tmp_path / "deep/valid.txt", out=tmp_path / "out"
        )
        assert texts(corpus, corpus.train) == ["this is a. txt", "this is b. txt", "this is deep / c. md"]
    assert "photo.JPG" in messages() and corpus.summary["skipped_files"] == 2


def test_a_models_vocabulary_is_reused(run, toy_file, tmp_path):
    assert bj.prepare(toy_file, out=tmp_path / "a", tokenizer=run).tokenizer == bj.load(run).tokenizer
    with pytest.raises(bj.UsageError, match="Leave out --vocab-size"):
        bj.prepare(toy_file, out=tmp_path / "b", tokenizer=run, vocab_size=100)
    (tmp_path / "russian.txt").write_text("Это кот.\nЭто наш дом.\n" * 9)
    with pytest.raises(bj.UsageError, match="this vocabulary is not for this text"):
        bj.prepare(tmp_path / "russian.txt", out=tmp_path / "b", tokenizer=run)


def test_ids_past_16_bits_are_stored_whole(toy_file, tmp_path, corpus):
    filler = [f"filler{n}" for n in range(70_000)]
    large = bj.prepare(
        toy_file, out=tmp_path, tokenizer=bj.Tokenizer((*filler, *corpus.tokenizer.vocabulary))
    )
    np.testing.assert_array_equal(large.train.tokens, corpus.train.tokens.astype(int) + 70_000)


def test_nothing_is_overwritten(toy_file, tmp_path):
    bj.prepare(toy_file, out=tmp_path / "corpus")
    (tmp_path / "notes.txt").write_text("mine")
    before = files_of(tmp_path)
    bj.prepare(toy_file, out=tmp_path / "corpus")
    for out, message in (
        ("corpus", "other text or settings"),
        (".", "already exists"),
        ("notes.txt", "already exists"),
    ):
        with pytest.raises(bj.UsageError, match=message):
            bj.prepare(toy_file, out=tmp_path / out, cased=True)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize(
    ("source", "message"), [("gone", "does not exist"), ("*.txt", "nothing matches"), (".", "no text files")]
)
def test_missing_input_is_named(tmp_path, source, message):
    with pytest.raises(bj.UsageError, match=message):
        bj.prepare(tmp_path / source, out=tmp_path / "out")


def test_a_damaged_or_newer_corpus_is_refused(corpus, tmp_path):
    cut, swapped, newer = (shutil.copytree(corpus.path, tmp_path / name) for name in "abc")
    (cut / "tokens.bin").write_bytes(b"12")
    (swapped / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (newer / "corpus.json").write_text(json.dumps(corpus.manifest | {"format_version": 99}))
    for folder, message in (cut, "cut short"), (swapped, "not the one that made"), (newer, "Upgrade"):
        with pytest.raises(bj.UsageError, match=message):
            bj.Corpus(folder)


def test_the_built_in_corpus_is_prose_of_a_useful_size(tmp_path):
    summary = bj.prepare("demo:", out=tmp_path, vocab_size=2048).summary
    assert summary["documents"] > 200 and summary["tokens"] > 200_000 and summary["unknown_rate"] < 1e-3


def test_real_wikipedia_and_novels_give_their_published_counts(real_data, tmp_path):
    sources = real_data / "pretrain"
    corpus = bj.prepare(
        sources / "en-wikipedia/valid", valid=sources / "en-books/valid", out=tmp_path, vocab_size=8192
    )
    summary = corpus.summary
    assert (summary["documents"], summary["valid_documents"], summary["vocab_size"]) == (134, 2, 8192)
    assert 20 < summary["tokens"] / summary["sentences"] < 45
    assert summary["unknown_rate"] < 1e-3
    assert not any("< doc" in text for text in texts(corpus, corpus.train))


def test_texts_in_python_are_never_read_as_the_format_of_files(tmp_path):
    texts = [f"Sentence {n}, with a comma." for n in range(20)]
    plain = bj.prepare(texts, out=tmp_path / "plain")
    assert bj.prepare(texts, out=tmp_path / "csv", format="csv").fingerprint == plain.fingerprint


def test_a_messy_folder_gives_its_text_and_counts_the_rest(run, tmp_path, messages):
    (folder := tmp_path / "docs").mkdir()
    for name in "a.html", "b.HTML", "c.pdf":
        (folder / name).write_text("<p>Markup.</p>")
    with pytest.raises(bj.UsageError, match=r"no text files, only 2 \.html, 1 \.pdf"):
        bj.prepare(folder, out=tmp_path / "out")
    (folder / "text.txt").write_text(toy_text())
    (folder / "NEWS").write_bytes(b"Caf\xe9")
    (folder / "link").symlink_to(tmp_path / "nowhere")
    corpus = bj.prepare(folder, out=tmp_path / "out", exclude=["NEWS"])
    assert corpus.fingerprint == bj.prepare(folder / "text.txt", out=tmp_path / "clean").fingerprint
    assert corpus.summary["skipped_files"] == 5 and "2 .html" in messages()
    with pytest.raises(bj.UsageError, match="--init"):
        bj.prepare(run, out=tmp_path / "model")


def test_the_summary_says_how_much_each_reader_left_out(tmp_path, messages):
    markers = [f"*** {edge} OF THE PROJECT GUTENBERG EBOOK X ***" for edge in ("START", "END")]
    dropped = ["My notes.", *markers, "My own essay."]
    (tmp_path / "a.txt").write_text("\n".join([*dropped[:2], "A book. It ends.", *dropped[2:]]))
    summary = bj.prepare(tmp_path / "a.txt", out=tmp_path / "out").summary
    count = len("".join(dropped).replace(" ", ""))
    assert summary["left_out_characters"] == {"gutenberg": count} and f"{count} characters" in messages()


def test_text_that_the_tokenizer_would_mostly_lose_is_refused(run, toy_file, tmp_path):
    (tmp_path / "jis.txt").write_bytes(
        ("今日は雨が降っています。" * 30 + "\nひどい話だった。").encode("iso2022_jp")
    )
    with pytest.raises(bj.UsageError, match=r"jis\.txt is words with control characters.*--encoding"):
        bj.prepare([toy_file, tmp_path / "jis.txt"], out=tmp_path / "out")
    assert bj.prepare(tmp_path / "jis.txt", encoding="iso2022_jp", out=tmp_path / "out").summary["tokens"]
    # Only a third of the tokens are unknown, but each stands for a phrase.
    with pytest.raises(bj.UsageError, match="of the characters in the text are unknown"):
        bj.prepare(["bada น้ำในแม่น้ำเจ้าพระยาขึ้นสูงมาก kile", "moni"], tokenizer=run, out=tmp_path / "thai")


def test_a_table_and_wrapped_records_give_their_texts(tmp_path):
    (tmp_path / "a.txt").write_text("id,text\n1,good\n2,bad\n")
    (tmp_path / "a.json").write_text('{"message": "ok", "hits": [{"text": "good"}, {"text": "bad"}]}')
    for name in "a.txt", "a.json":
        corpus = bj.prepare(tmp_path / name, valid=["bad good"], out=tmp_path / name[2:])
        assert texts(corpus) == ["good", "bad"]
