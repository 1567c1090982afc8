"""Each command, given files that are empty, cut short, of the wrong kind or missing a part."""

import gzip
import random
import shutil

import pytest

import bertjax as bj
from bertjax import cli
from tests.helpers import files_of, toy_text

TEXT_READERS = [
    "prepare {bad} --out {out}",
    "pretrain {bad} --out {out}",
    "ablate masking {bad} --out {out}",
    "ablate {bad} {corpus} --out {out}",
    "finetune {run} --task classify --train {bad} --out {out}",
    "evaluate {run} {bad}",
    "evaluate {tuned} {bad}",
    "report {bad} --out {out}",
    "export {bad} --out {out}",
]
LINE_READERS = ["predict {tuned} {bad}", "embed {run} {bad} --out {out}.npy"]
BAD_FILES = {
    "cut.txt.gz": gzip.compress(toy_text().encode())[:300],
    "cut.jsonl": b'{"text": "bada", "label": 1}\n{"text": "ki',
    "cut.parquet": b"PAR1\x15\x04",
    "noise.txt": random.Random(0).randbytes(5000),
    "paper.pdf": b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n",
    "deep.json": b"[" * 200_000,
}


@pytest.fixture(scope="module")
def places(corpus, run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    examples = [{"text": word, "label": word} for word in ("bada", "kile")]
    tuned = bj.finetune(
        run, task="classify", train=examples, dev=examples, out=folder / "tuned", epochs=1, keep_overlap=True
    )
    tuned.export_hf(folder / "export")
    bj.ablate({"a": {}}, corpus, out=folder / "study", seeds=1, steps=2, layers=1, width=8, eval_rows=8)
    return {"corpus": corpus.path, "run": run} | {path.name: path for path in folder.iterdir()}


@pytest.fixture
def refused(places, tmp_path, capfd):
    def check(command, bad, may_work=False):
        before = files_of(tmp_path)
        try:
            cli.main(command.format(**places, bad=bad, out=tmp_path / "out").split())
        except SystemExit as stop:
            log = capfd.readouterr().err
            assert stop.code == 2 and log.count("error: ") == 1, (command, log)
            assert files_of(tmp_path) == before, command
        else:
            assert may_work, command

    return check


@pytest.mark.parametrize("name", [*BAD_FILES, "empty.txt", "empty.csv"])
def test_a_bad_file_gives_one_message_and_leaves_nothing(name, refused, tmp_path):
    (tmp_path / name).write_bytes(BAD_FILES.get(name, b""))
    for command in TEXT_READERS + LINE_READERS * (name in BAD_FILES):
        refused(command, tmp_path / name)


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("corpus", "plan {bad}"),
        ("corpus", "prepare {bad} {corpus} --out {out}"),
        ("tuned", "export {bad} --out {out}"),
        ("tuned", "report {bad} --out {out}"),
        ("export", "export {bad} --out {out}"),
        ("study", "report {bad} --out {out}"),
    ],
)
def test_a_folder_with_a_file_missing_cut_or_blank_works_or_gives_one_message(
    kind, command, places, refused, tmp_path
):
    folder, out = shutil.copytree(places[kind], tmp_path / "bad"), tmp_path / "out"
    for path in [path for path in folder.iterdir() if path.is_file()]:
        whole = path.read_bytes()
        for damage in None, whole[: len(whole) // 2], b'{"format_version": 1}':
            path.unlink() if damage is None else path.write_bytes(damage)
            refused(command, folder, may_work=True)
            shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
        path.write_bytes(whole)


def test_an_output_that_cannot_be_made_or_is_taken_is_refused_before_any_work(refused, toy_file, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.npy").write_text("mine")
    commands = [
        f"prepare {toy_file}",
        "pretrain {corpus}",
        "ablate masking {corpus}",
        f"finetune {{run}} --task classify --train {toy_file}",
        f"embed {{run}} {toy_file}",
        "export {run}",
        "report {run}",
    ]
    for command in commands:
        for out in "mine", "mine/notes.npy", "mine/notes.npy/below.npy":
            refused(command + " --out {bad}", tmp_path / out)
