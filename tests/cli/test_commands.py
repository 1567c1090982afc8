import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from bertjax.cli import main
from tests.helpers import SMALL_RUN, command, flags, wait_until


def test_the_main_job_prints_only_json_on_stdout(toy_file, tmp_path, capfd, monkeypatch):
    def result(*arguments):
        main([*map(str, arguments), "--json"])
        out, log = capfd.readouterr()
        return json.loads(out), log

    monkeypatch.chdir(tmp_path)
    prepared, _ = result("prepare", toy_file, "--out", "corpus")
    assert prepared["documents"] + prepared["valid_documents"] == 120 and {"tokens", "vocab_size"} < set(
        prepared
    )
    trained, log = result("pretrain", "corpus", "--out", "runs/a", *flags(SMALL_RUN))
    assert trained["step"] == 20 and trained["tokens_per_second"] > 0 and 0 <= trained["nsp_accuracy"] <= 1
    assert log.startswith("Devices: ") and "step 20/20  loss" in log and "\x1b" not in log
    assert result("export", "runs/a", "--out", "hf")[0]["parameters"] == trained["parameters"]
    scores, _ = result("evaluate", "hf", "corpus", "--seq-len", 32)
    assert scores["mlm_loss"] == pytest.approx(trained["mlm_loss"], abs=1e-3)
    assert len(result("fill-mask", "hf", "bada [MASK]", "--top-k", 3)[0]["bada [MASK]"]) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prepare gone.txt --out x", "gone.txt does not exist"),
        ("prepare --out x", "no source"),
        ("prepare demo: --out x --encoding klingon", "unknown encoding"),
        ("prepare demo: --out x --vocab-size 20", "cannot hold"),
        ("prepare demo: --out /dev/null/x", "/dev/null"),
        ("pretrain gone --out x", "gone does not exist"),
        ("pretrain demo: --out x --steps 0", "steps must be at least 1"),
        ("export ./gone --out x", "does not exist"),
        ("plan --import gone", "no such module or file"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        main(arguments.split())
    out, log = capsys.readouterr()
    assert stopped.value.code == 2 and not out and not list(tmp_path.iterdir())
    assert log.count("error: ") == 1 and message in log.splitlines()[-1]


def test_an_unknown_command_gets_the_list_of_commands(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["nope"])
    assert stopped.value.code == 2 and "fill-mask" in capsys.readouterr().err


def test_help_and_prepare_do_not_import_jax(toy_file, tmp_path):
    for arguments in ["pretrain", "--help"], ["prepare", toy_file, "--out", tmp_path]:
        words = [sys.executable, "-X", "importtime", "-m", "bertjax", *arguments]
        imports = subprocess.run(words, capture_output=True, text=True, check=True).stderr
        assert " tyro\n" in imports and " jax\n" not in imports


def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(corpus, tmp_path):
    reader, terminal = pty.openpty()
    words = [sys.executable, "-m", "bertjax", "pretrain", corpus.path, "--out", tmp_path, *flags(SMALL_RUN)]
    shown = b""
    with subprocess.Popen(
        words, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    ) as process:
        os.close(terminal)
        with suppress(OSError):  # How Linux reports a closed terminal.
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    assert process.returncode == 0
    last = [line for line in shown.decode().splitlines() if "━" in line][-1]
    assert all(part in last for part in ("20/20", "loss", "tokens/s", "left"))


def test_sigterm_leaves_nothing_half_written(run, tmp_path):
    (tmp_path / "texts.txt").write_text("bada kile moni\n" * 2_000_000)
    with command("embed", run, tmp_path / "texts.txt", "--out", tmp_path / "a.npy") as process:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".partial-*/*")), process)
        process.terminate()
        assert process.wait() == 143
    assert [path.name for path in tmp_path.iterdir()] == ["texts.txt"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no device that is always full")
def test_output_to_a_full_disk_gives_one_message():
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "bertjax", "plan", "--accelerator", "h100"]
        result = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True, env=buffered)
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1 and "Make room" in result.stderr
