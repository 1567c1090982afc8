"""Workers, stopping and going on, shards, joined corpora and duplicates."""

import json
import os
import random
import signal
import subprocess
import sys

import datasets
import numpy as np
import pandas
import pytest

import bertjax as bj
from bertjax.data.corpus import bundles, parts
from bertjax.data.corpus.parts import Part
from bertjax.data.corpus.writer import CorpusWriter
from bertjax.system.files import WORK
from tests.helpers import SMALL_RUN, command, finish, texts, toy_text, wait_until

DOCUMENTS = toy_text().strip().split("\n\n")
EXPECTED = sorted(" ".join(document.split()) for document in DOCUMENTS)


def everything(corpus):
    return sorted(texts(corpus) + texts(corpus, corpus.valid))


@pytest.fixture
def folder(tmp_path):
    """The toy text in one large file and many small ones."""
    (folder := tmp_path / "text").mkdir()
    (folder / "large.txt").write_text("\n\n".join(DOCUMENTS[:60]))
    for number, document in enumerate(DOCUMENTS[60:]):
        (folder / f"small{number:02}.txt").write_text(document)
    return folder


@pytest.fixture
def small_jobs(monkeypatch):
    monkeypatch.setattr(bundles, "BUNDLE_BYTES", 500)
    monkeypatch.setattr(bundles, "CHUNK_CHARACTERS", 700)


@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        lambda texts: ({"id": 1, "text": text.splitlines()} for text in texts),
        lambda texts: pandas.DataFrame({"Text": texts}),
        lambda texts: datasets.Dataset.from_dict({"text": texts}),
        lambda texts: datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(),
        lambda texts: [iter(texts[:50]), datasets.Dataset.from_dict({"text": texts[50:]})["text"]],
    ],
)
def test_texts_in_python_give_the_corpus_of_their_file(corpus, tmp_path, make):
    for _ in "new", "found":
        assert bj.prepare(make(DOCUMENTS), out=tmp_path).fingerprint == corpus.fingerprint


def test_a_slip_in_a_name_is_never_taken_for_text(toy_file, tmp_path):
    for names in ["trian.txt"], ["my notes.txt", "my_folder"], [str(toy_file), "my other folder"]:
        with pytest.raises(bj.UsageError, match="does not exist"):
            bj.prepare(names, out=tmp_path)
    process = command("prepare", "my first folder", "my other folder", "--out", tmp_path)
    assert "my first folder does not exist" in process.communicate()[1]


def test_how_the_work_is_divided_changes_nothing(folder, corpus, tmp_path, small_jobs):
    for workers in 1, 2:
        assert (
            bj.prepare(folder, out=tmp_path / str(workers), workers=workers).fingerprint == corpus.fingerprint
        )
    (folder / "small30.txt").write_bytes(b"caf\xe9")
    with pytest.raises(bj.UsageError, match=r"small30\.txt is not utf-8"):
        bj.prepare(folder, out=tmp_path / "bad", workers=2)


def test_workers_do_not_run_the_users_script_again(toy_file, tmp_path):
    script = "import sys, bertjax\nprint('once')\nbertjax.prepare(sys.argv[1], out=sys.argv[2], workers=2)"
    (tmp_path / "script.py").write_text(script)
    arguments = [sys.executable, tmp_path / "script.py", toy_file, tmp_path / "out"]
    assert subprocess.run(arguments, capture_output=True, check=True).stdout == b"once\n"


def test_an_interrupted_command_does_no_work_twice(
    folder, corpus, tmp_path, small_jobs, monkeypatch, messages
):
    tokenized, done = parts._tokenized, []

    def stop_at_every_seventh(passages, *rest):
        done.append(passages)
        if len(done) % 7 == 0:
            done[-1] = []
            raise KeyboardInterrupt
        return tokenized(passages, *rest)

    monkeypatch.setattr(parts, "_tokenized", stop_at_every_seventh)
    for _ in range(30):
        try:
            resumed = bj.prepare(folder, out=tmp_path / "out", workers=1)
            break
        except KeyboardInterrupt:
            with pytest.raises(bj.UsageError, match="not finished"):
                bj.pretrain(tmp_path / "out", out=tmp_path / "run")
    assert resumed.fingerprint == corpus.fingerprint and not list(resumed.path.glob(".*"))
    assert len(done) > 30 and messages().count("Training a vocabulary") == 1
    assert [passage for chunk in done for passage in chunk if passage] == [
        s for d in DOCUMENTS for s in d.splitlines()
    ]


@pytest.mark.slow
def test_kills_at_any_moment_end_in_the_same_corpus_and_leave_no_worker(tmp_path):
    lines, rng = toy_text().split("\n"), random.Random(0)
    (tmp_path / "text.txt").write_text("\n".join(rng.choices(lines, k=1_500_000)))
    arguments = "prepare", tmp_path / "text.txt", "--workers", 2, "--out"
    finish(command(*arguments, tmp_path / "whole"))
    work = tmp_path / "out" / WORK
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job hands on ignoring it.
    for count, stop in (2, signal.SIGKILL), (10, signal.SIGINT), (20, signal.SIGTERM):
        process = command(*arguments, work.parent)
        wait_until(lambda count=count: len(list(work.glob("*.npy"))) >= count, process)
        with pytest.raises(bj.UsageError, match="another command"):
            bj.prepare(tmp_path / "text.txt", out=work.parent)
        process.send_signal(stop)
        _, log = process.communicate(timeout=20)  # A worker that lived on would hold the pipes open.
        assert "Traceback" not in log and not (work.parent / "corpus.json").exists()
    assert "Going on" in finish(command(*arguments, work.parent))[1]
    assert bj.Corpus(work.parent).fingerprint == bj.Corpus(tmp_path / "whole").fingerprint


def test_shards_have_one_vocabulary_and_each_document_once(folder, tmp_path):
    shards = [bj.prepare(folder, out=tmp_path / f"shards/{n}", shard=f"{n}/3") for n in range(3)]
    assert sorted(text for shard in shards for text in everything(shard)) == EXPECTED
    assert all(35 <= len(everything(shard)) <= 45 for shard in shards)
    joined = bj.prepare(f"{tmp_path}/shards/*", out=tmp_path / "joined")
    assert everything(joined) == EXPECTED
    (tmp_path / "shards/slurm-1.out").write_text("A log.")
    with pytest.raises(bj.UsageError, match=r"both text \(.*slurm-1"):
        bj.prepare(f"{tmp_path}/shards/*", out=tmp_path / "mixed")
    with pytest.raises(bj.UsageError, match="not among the corpora: 2/3"):
        bj.prepare(shards[:2], out=tmp_path / "two")
    two = bj.prepare(shards[:2], out=tmp_path / "two", some_shards=True)
    assert everything(two) == sorted(everything(shards[0]) + everything(shards[1]))
    for shard, message in ("1/3", "for each shard"), ("3/3", "from 0 to N - 1"):
        with pytest.raises(bj.UsageError, match=message):
            bj.prepare(folder, out=shards[0].path, shard=shard)
    with pytest.raises(bj.UsageError, match="Use fewer shards"):
        bj.prepare(folder / "small00.txt", out=tmp_path / "empty", shard="1/2")


def test_joining_neither_leaks_a_books_ending_nor_holds_out_a_book_for_each_shard(corpus, tmp_path):
    books = [" ".join(DOCUMENTS[n::8]) for n in range(8)]

    def prepare(name, sources, **settings):
        return bj.prepare(sources, out=tmp_path / name, tokenizer=corpus.tokenizer, **settings)

    whole, one = prepare("whole", books), prepare("one", books[:1])
    shards = [prepare(f"shard{n}", books, shard=f"{n}/4") for n in range(4)]
    joined = prepare("b", shards)
    assert everything(joined) == everything(whole) and joined.summary["valid_documents"] == 1
    for name, sources in ("a", [one, whole]), ("z", [whole, one]):
        joined = prepare(name, sources)
        assert sorted(texts(joined, joined.valid)) == sorted(
            texts(one, one.valid) + texts(whole, whole.valid)
        )
        assert joined.summary["tokens"] == whole.summary["tokens"] - one.summary["valid_tokens"]
    assert prepare("c", books, valid=shards[0]).summary["documents"] == 6


def test_duplicates_are_dropped_and_held_out_text_is_never_trained_on(tmp_path, small_jobs):
    repeats = [document.upper().replace("\n", "\r\n") for document in DOCUMENTS[::2]]
    corpus = bj.prepare(DOCUMENTS + repeats, out=tmp_path / "a", workers=1)
    assert everything(corpus) == EXPECTED and corpus.summary["duplicates"] == 60
    corpus = bj.prepare(DOCUMENTS, valid=repeats, out=tmp_path / "b", workers=1)
    assert everything(corpus) == EXPECTED and corpus.summary["documents"] == 60
    with pytest.raises(bj.UsageError, match="also held out"):
        bj.prepare(repeats, valid=DOCUMENTS, out=tmp_path / "c", workers=1)


def test_pretrain_takes_several_corpora_that_overlap(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("bertjax.data.corpus.writer._COPIED_SENTENCES", 7)
    first, second = (
        bj.prepare(documents, valid=held, out=tmp_path / name, tokenizer=corpus.tokenizer)
        for name, documents, held in [
            ("a", DOCUMENTS[:80] + DOCUMENTS[:9] + DOCUMENTS[119:], DOCUMENTS[100:105]),
            ("b", DOCUMENTS[40:], DOCUMENTS[:5]),
        ]
    )
    for _ in "new", "resumed":
        assert bj.pretrain([first, second.path], out=tmp_path / "run", **SMALL_RUN).summary["step"] == 20
    joined = bj.Corpus(tmp_path / "run/corpus")
    assert everything(joined) == EXPECTED and joined.summary["valid_documents"] == 10
    other = bj.prepare(DOCUMENTS, out=tmp_path / "c", vocab_size=60)
    with pytest.raises(bj.UsageError, match="another vocabulary"):
        bj.pretrain([first, other], out=tmp_path / "other")


def test_tokens_past_two_to_the_32_are_written_and_read(corpus, tmp_path):
    """The first 2**32 are a hole in the file."""
    writer, ids = CorpusWriter(tmp_path, corpus.tokenizer), np.arange(5, 25, dtype=np.uint16)
    writer.add([Part(ids[:1], np.array([1], np.int16), np.array([1]))])
    os.truncate(tmp_path / "tokens.bin", 2 * 2**32)
    writer._tokens = 2**32
    far = writer.add([Part(np.append(ids[:1], ids), np.array([1, 12, 8], np.int16), np.arange(1, 4))])
    manifest = corpus.manifest | writer.finish(*writer.distinct(far[1:2], far[2:])[:2])
    corpus.tokenizer.save(tmp_path)
    (tmp_path / "corpus.json").write_text(json.dumps(manifest))
    large = bj.Corpus(tmp_path)
    assert large.train.sentences[large.train.documents].tolist() == [[2**32 + 1, 2**32 + 13]]
    rows = bj.Rows(large.train, large.tokenizer, bj.RowConfig("ltr", 14))
    assert rows.batch([0]).inputs.token_ids.tolist() == [[2, *ids[:12], 3]]
