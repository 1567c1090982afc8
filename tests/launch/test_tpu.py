import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bertjax.training.reporting.metrics import read_records
from tests.helpers import (
    SMALL_RUN,
    assert_trees_close,
    command,
    finish,
    flags,
    free_port,
    wait_until,
    weights,
)
from tests.launch import gcloud

SCRIPT = Path(__file__).parents[2] / "launch/tpu.sh"
OPTIONS = "--zone", "here", "--accelerator=v5e-16", "--spot", "--"
JOB = "pretrain", "demo:", "--out", "gs://bucket/run"
SAVES_ON_SIGTERM = (
    "trap 'touch $CLOUD/saved-$WORKER; exit 143' TERM; touch $CLOUD/up-$WORKER; sleep 100 & wait"
)


class Cloud:
    def __init__(self, folder):
        self.folder, self.launchers = folder, []

    def launch(self, *job, options=OPTIONS):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell that starts a job in the background has it ignore Ctrl-C.
        start = ["env", "--default-signal=INT", SCRIPT, *options, *(job or JOB)]
        self.launchers.append(subprocess.Popen(start, **pipes))
        return self.launchers[-1]

    def slices(self):
        return [path.parent for path in self.folder.glob("*/state")]

    def calls(self, verb):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if call[0] == verb]

    def count(self, pattern):
        return len(list(self.folder.glob(pattern)))


@pytest.fixture
def cloud(tmp_path, monkeypatch, program):
    cloud = Cloud(tmp_path / "cloud")
    cloud.folder.mkdir()
    monkeypatch.setenv("CLOUD", str(cloud.folder))
    monkeypatch.setenv("BERTJAX_PAUSE", "0.2")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    program("gcloud", f'exec {sys.executable} -S {gcloud.__file__} "$@"')
    yield cloud
    for launcher in cloud.launchers:
        launcher.kill()
    for tpu in cloud.slices():
        gcloud.power_off(tpu)


def test_arguments_arrive_intact_on_every_worker_and_the_slice_is_deleted(cloud, program, tmp_path):
    program(
        "python", r'printf "%s\0" "$JAX_PLATFORMS" "$@" > $CLOUD/seen-$WORKER; echo log >&2; echo $WORKER'
    )
    odd = "two words", "it's", '"quoted"', "$(touch x) `y` \\", "*", "", "line\nbreak", "日本語"
    out, log = finish(cloud.launch(*JOB, "--header", *odd))
    assert sorted(out.split()) == ["0", "1"] and "\nlog\n" in log
    for worker in 0, 1:
        seen = (cloud.folder / f"seen-{worker}").read_text().split("\0")[:-1]
        assert seen == ["tpu,cpu", "-m", "bertjax", *JOB, "--header", *odd]
    assert (tmp_path / "installed").read_text().endswith("[tpu,gcs]\n")
    (created,) = cloud.calls("create")
    assert {"--spot", "--accelerator-type=v5litepod-16"} < set(created) and not cloud.slices()


def test_a_dry_run_prints_the_commands_of_a_real_one(cloud, program):
    printed, _ = finish(cloud.launch(options=("--dry-run", *OPTIONS)))
    assert not cloud.count("*")
    program("python", "true")
    finish(cloud.launch())
    lines = [shlex.split(line)[4:] for line in printed.splitlines() if not line.startswith("#")]
    for verb in "ssh", "delete":
        assert [line for line in lines if line[0] == verb] == cloud.calls(verb)
    assert [line[0] for line in lines] == ["create", "list", "scp", "ssh", "ssh", "ssh", "delete"]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (("pretrain", "demo:", "--out", "runs/a"), "--out must be on gs://"),
        (("pretrain", __file__, "--out=gs://bucket/run"), "cannot read"),
        ((*JOB, f"--init={__file__}"), "cannot read"),
        (("export", "gs://bucket/run"), "pretrain or finetune"),
    ],
)
def test_a_job_that_cannot_work_rents_nothing(cloud, job, message):
    launcher = cloud.launch(*job)
    assert message in launcher.communicate()[1] and launcher.returncode == 2 and not cloud.count("*")


@pytest.mark.parametrize(
    ("name", "script", "status", "starts"),
    [("python", "exit 2", 2, 2), ("python", "exit 1", 1, 4), ("pip", "exit 1", 1, 0)],
    ids=["a mistake", "a crash", "a failed install"],
)
def test_a_failure_ends_with_the_slice_deleted(cloud, program, name, script, status, starts):
    program(name, script)
    launcher = cloud.launch()
    launcher.communicate(timeout=100)
    assert launcher.returncode == status and not cloud.slices()
    assert str(cloud.calls("ssh")).count("worker.sh start") == starts


def test_a_request_that_keeps_failing_is_given_up(cloud):
    (cloud.folder / "no-capacity").touch()
    assert "giving up" in cloud.launch().communicate(timeout=100)[1]
    assert len(cloud.calls("create")) == 4 and not cloud.slices()


def test_a_slice_that_cannot_be_deleted_is_reported(cloud, program):
    program("python", "true")
    (cloud.folder / "broken-delete").touch()
    launcher = cloud.launch()
    assert "STILL COST MONEY" in launcher.communicate(timeout=100)[1] and launcher.returncode == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_launcher_lets_all_workers_save_and_deletes_the_slice(cloud, program, number):
    program("python", SAVES_ON_SIGTERM)
    launcher = cloud.launch()
    wait_until(lambda: cloud.count("up-*") == 2, launcher)
    launcher.stderr.close()  # As when Ctrl-C also ends a `tee`.
    launcher.send_signal(number)
    launcher.wait(100)
    assert launcher.returncode == 128 + number and cloud.count("saved-*") == 2 and not cloud.slices()


def test_a_lost_connection_does_not_end_a_run(cloud, program):
    program("python", "until [ -e $CLOUD/go ]; do sleep 0.1; done")
    (cloud.folder / "no-following").touch()
    launcher = cloud.launch()
    wait_until(lambda: cloud.count("calls") and str(cloud.calls("ssh")).count("follow") > 5, launcher)
    (cloud.folder / "no-following").rename(cloud.folder / "go")
    finish(launcher)
    assert "worker.sh stop" not in str(cloud.calls("ssh")) and not cloud.slices()


def test_a_run_outlives_its_terminal_and_only_the_same_command_takes_it_up(cloud, program):
    program("python", "echo >> $CLOUD/starts; until [ -e $CLOUD/go ]; do sleep 0.1; done; echo done")
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, it would be handed on as ignored.
    first = cloud.launch()
    signal.signal(signal.SIGHUP, before)
    wait_until(lambda: cloud.count("*/0/*/followed"), first)
    first.send_signal(signal.SIGHUP)
    first.wait(60)
    assert "under another command" in cloud.launch(*JOB, "--seed", "1").communicate()[1]
    again = cloud.launch()
    wait_until(lambda: str(cloud.calls("ssh")).count("follow") == 2, again)
    (cloud.folder / "go").touch()
    assert finish(again)[0] == "done\n" * 2 and (cloud.folder / "starts").read_text() == "\n\n"
    assert len(cloud.calls("create")) == 1 and not cloud.slices()


@pytest.mark.slow
def test_a_slice_whose_launcher_is_gone_deletes_itself_once_idle(cloud, program):
    program("python", "touch $CLOUD/up; sleep 20; touch $CLOUD/finished")
    launcher = cloud.launch()
    wait_until(lambda: cloud.count("up"), launcher)
    launcher.kill()
    deadline = time.monotonic() + 100
    while cloud.slices() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not cloud.slices() and cloud.count("finished")


@pytest.mark.slow
def test_a_preempted_run_resumes_on_a_new_slice(cloud, program, bucket, corpus, tmp_path, monkeypatch):
    # A slice's hosts find each other by themselves. These must be told.
    meeting = f"--coordinator 127.0.0.1:{free_port()} --num-processes 2 --process-id $WORKER"
    program("python", f'exec {sys.executable} "$@" {meeting}')
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for path in corpus.path.iterdir():
        bucket.pipe(f"bucket/my corpus/{path.name}", path.read_bytes())
    settings = flags(SMALL_RUN | {"steps": 60, "save_every": 10, "precision": "float32"})
    launcher = cloud.launch(
        "pretrain", "gs://bucket/my corpus", "--out", "gs://bucket/run", *settings, "--fsdp", "2", "--json"
    )
    wait_until(
        lambda: time.sleep(0.1) or bucket.exists("bucket/run/checkpoints/10/commit_success.txt"), launcher
    )
    gcloud.preempt(*cloud.slices())
    out, log = finish(launcher)
    assert "2 x CPU in 2 processes" in log and "Resuming after step" in log
    assert len(cloud.calls("create")) == 2 and not cloud.slices()

    finish(command("export", "gs://bucket/run", "--out", tmp_path / "hf"))
    finish(command("pretrain", corpus.path, "--out", tmp_path / "alone", *settings))
    assert json.loads(out)["mlm_loss"] == pytest.approx(
        read_records(tmp_path / "alone")[-1]["mlm_loss"], 1e-4
    )
    assert_trees_close(weights(tmp_path / "hf"), weights(tmp_path / "alone"), 1e-4)
