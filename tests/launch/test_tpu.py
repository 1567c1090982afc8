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
OPTIONS = "--zone", "here", "--accelerator=v5e-16", "--spot", "--stall-minutes=9999"
JOB = "pretrain", "demo:", "--out", "gs://bucket/run"
REAL_CHECK = f'exec {sys.executable} "$@"'
NO_CAPACITY = 'There is no more capacity in the zone "here"'
NO_QUOTA = "Quota 'IN_USE_ADDRESSES' exceeded. Limit: 8.0"
SAVES_ON_SIGTERM = (
    "trap 'touch $CLOUD/saved-$WORKER; exit 143' TERM; touch $CLOUD/up-$WORKER; sleep 100 & wait"
)


class Cloud:
    def __init__(self, folder, program):
        self.folder, self.program, self.launchers = folder, program, []

    def python(self, training, check="true"):
        """Scripts in place of bertjax and of check.py. The run's last step is what the file `step` holds."""
        self.program(
            "python",
            f"""case $1 in
              -c) ;;
              */check.py) {check} ;;
              */last_step.py) cat $CLOUD/step ;;
              *) {training} ;;
            esac""",
        )

    def write(self, name, *lines):
        (self.folder / name).write_text("\n".join(lines))

    def run(self, *job, options=OPTIONS):
        launcher = self.launch(*job, options=options)
        log = launcher.communicate(timeout=100)[1]
        return launcher.returncode, log

    def starts(self):
        return str(self.calls("ssh")).count("worker.sh start")

    def launch(self, *job, options=OPTIONS):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell that starts a job in the background has it ignore Ctrl-C.
        start = ["env", "--default-signal=INT", SCRIPT, *options, "--", *(job or JOB)]
        self.launchers.append(subprocess.Popen(start, **pipes))
        return self.launchers[-1]

    def slices(self):
        return [path.parent for path in self.folder.glob("*/state")]

    def empties(self):
        deadline = time.monotonic() + 100
        while self.slices() and time.monotonic() < deadline:
            time.sleep(0.1)
        return not self.slices()

    def calls(self, verb):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if call[0] == verb]

    def count(self, pattern):
        return len(list(self.folder.glob(pattern)))


@pytest.fixture
def cloud(tmp_path, monkeypatch, program):
    cloud = Cloud(tmp_path / "cloud", program)
    cloud.folder.mkdir()
    monkeypatch.setenv("CLOUD", str(cloud.folder))
    monkeypatch.setenv("BERTJAX_PAUSE", "0.01")
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in "SSH_AUTH_SOCK", "PYTHON", *gcloud.LEFT_BEHIND:
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "venv/installed-tpu,gcs").touch()  # These workers share it, and would race to create it.
    cloud.write("step", "0")
    cloud.python("true")
    program("gcloud", f'exec {sys.executable} -S {gcloud.__file__} "$@"')
    yield cloud
    for launcher in cloud.launchers:
        launcher.kill()
    for tpu in cloud.slices():
        gcloud.power_off(tpu)


def test_arguments_arrive_intact_on_every_worker_and_the_slice_is_deleted(cloud, tmp_path):
    cloud.python(r'printf "%s\0" "$JAX_PLATFORMS" "$@" > $CLOUD/seen-$WORKER; echo log >&2; echo $WORKER')
    odd = "two words", "it's", '"quoted"', "$(touch x) `y` \\", "*", "", "line\nbreak", "日本語"
    out, log = finish(cloud.launch(*JOB, "--header", *odd))
    assert sorted(out.split()) == ["0", "1"] and "\nlog\n" in log
    for worker in 0, 1:
        seen = (cloud.folder / f"seen-{worker}").read_text().split("\0")[:-1]
        assert seen == ["tpu,cpu", "-m", "bertjax", *JOB, "--header", *odd]
    assert (tmp_path / "installed").read_text().endswith("[tpu,gcs]\n")
    (created,) = cloud.calls("create")
    assert {"--spot", "--accelerator-type=v5litepod-16"} < set(created) and not cloud.slices()


def test_a_dry_run_prints_the_commands_of_a_real_one(cloud):
    printed, _ = finish(cloud.launch(options=("--dry-run", *OPTIONS)))
    assert not cloud.count("calls")
    finish(cloud.launch())
    lines = [shlex.split(line)[4:] for line in printed.splitlines() if not line.startswith("#")]
    for verb in "ssh", "delete":
        assert [line for line in lines if line[0] == verb] == cloud.calls(verb)
    assert [line[0] for line in lines] == ["create", "list", "scp", "ssh", "ssh", "ssh", "delete"]


@pytest.mark.parametrize(
    ("options", "job", "message"),
    [
        ((), ("pretrain", "demo:", "--out", "runs/a"), "--out must be on gs://"),
        ((), ("export", "gs://bucket/run"), "pretrain or finetune"),
        ((), (*JOB, "--sise", "base"), "--size"),
        (("--dry-run",), (*JOB, "--sise", "base"), "--size"),
        ((), (*JOB, "--help"), "Pretrain a model"),
        (("--env", "MINE"), JOB, "not set"),
        (("--env", "HF_TOKEN=hf_secret"), JOB, "only a name"),
        (("--stall-minutes", "0"), JOB, "above 0"),
    ],
)
def test_a_job_that_cannot_work_is_refused_without_a_call(cloud, program, options, job, message):
    cloud.python("true", check=REAL_CHECK)
    program("gcloud", "touch $CLOUD/calls; exit 1")
    status, log = cloud.run(*job, options=(*OPTIONS, *options))
    assert status == 2 and message in log and "hf_secret" not in log and not cloud.count("calls")


@pytest.mark.parametrize("path", ["gs://data/my corpus", "gs://bucket"])
def test_a_missing_corpus_or_bucket_rents_nothing(cloud, path):
    cloud.python("true", check="echo gs://data/model; echo gs://data/my corpus")
    cloud.write("missing", path)
    status, log = cloud.run()
    assert status == 2 and f"{path} does not exist" in log and not cloud.calls("create")


def test_variables_reach_the_workers_and_no_log_or_command_line(cloud, monkeypatch):
    values = {"HF_TOKEN": "hf_secret", "TFDS_DATA_DIR": "gs://data/tfds", "MINE": "it's $(false)\n*=\n"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    cloud.python(
        r"""printf '%s\0' "$HF_TOKEN" "$TFDS_DATA_DIR" "$MINE" > $CLOUD/seen-$WORKER
        stat -c %a . ../*.tar.gz > $CLOUD/modes-$WORKER
        cat /proc/$PPID/cmdline $SLICE/startup.sh"""
    )
    options = *OPTIONS, "--env", "MINE"
    shown = finish(cloud.launch(options=options)), finish(cloud.launch(options=(*options, "--dry-run")))
    assert "hf_secret" not in str(shown) + (cloud.folder / "calls").read_text()
    for worker in 0, 1:
        assert (cloud.folder / f"seen-{worker}").read_text().split("\0")[:-1] == list(values.values())
        assert (cloud.folder / f"modes-{worker}").read_text().split() == ["700", "600"]


@pytest.mark.parametrize(
    ("option", "flag"), [("--internal-ips", "--tunnel-through-iap"), ("--same-network", "--internal-ip")]
)
def test_a_slice_without_external_addresses_is_reached(cloud, option, flag):
    finish(cloud.launch(options=(*OPTIONS, option)))
    assert "--internal-ips" in cloud.calls("create")[0] and flag in cloud.calls("ssh")[0]


@pytest.mark.parametrize(
    ("training", "install", "status", "starts"),
    [("exit 2", "true", 2, 2), ("exit 1", "true", 1, 4), ("true", "exit 1", 1, 0)],
    ids=["a mistake", "a crash", "a failed install"],
)
def test_a_failure_ends_with_the_slice_deleted(cloud, program, training, install, status, starts):
    cloud.python(training)
    program("pip", install)
    assert cloud.run()[0] == status and cloud.starts() == starts and not cloud.slices()


def test_failures_do_not_add_up_while_the_run_gets_further(cloud):
    cloud.python("((WORKER)) && exit; n=$(($(<$CLOUD/step) + 1)); echo $n >$CLOUD/step; ((n > 2)) || exit 2")
    assert cloud.run()[0] == 0 and cloud.starts() == 3


def test_a_run_that_hangs_is_restarted_and_then_its_slice_is_deleted(cloud, monkeypatch):
    monkeypatch.setenv("BERTJAX_SECONDS_TO_SAVE", "0.1")
    cloud.python("trap '' TERM; while sleep 0.1; do echo still waiting >&2; done")
    status, log = cloud.run(options=(*OPTIONS, "--stall-minutes=5"))
    assert status == 1 and "no new step for 5 minutes" in log and cloud.starts() == 2 and not cloud.slices()


@pytest.mark.slow
def test_a_silent_run_whose_steps_advance_is_left_alone(cloud, program):
    program(
        "python",
        """case $1 in
          */last_step.py) echo >> $CLOUD/looks-$WORKER; wc -l < $CLOUD/looks-$WORKER ;;
          -m) until [[ $(sed -n 4= $CLOUD/looks-$WORKER) ]]; do sleep 0.05; done ;;
        esac""",
    )
    assert cloud.run(options=(*OPTIONS, "--stall-minutes=5"))[0] == 0 and cloud.starts() == 1


@pytest.mark.slow
@pytest.mark.parametrize("file", ["errors-create", "failures"])
def test_a_shortage_of_chips_is_waited_out(cloud, file):
    cloud.write(file, *[NO_CAPACITY] * 4, "Internal error")
    assert cloud.run()[0] == 0 and len(cloud.calls("create")) == 6 and not cloud.slices()


@pytest.mark.parametrize("file", ["errors-create", "failures"])
def test_a_request_that_keeps_failing_is_given_up_with_googles_reason(cloud, file):
    cloud.write(file, *[NO_QUOTA] * 9)
    status, log = cloud.run()
    assert status == 1 and NO_QUOTA in log and len(cloud.calls("create")) == 4 and not cloud.slices()


@pytest.mark.parametrize(("initiator", "status", "requests"), [("SERVICE", 0, 2), ("USER", 1, 1)])
def test_a_suspended_slice_is_replaced_unless_somebody_deleted_it(cloud, initiator, status, requests):
    cloud.python("[ -e $CLOUD/go ] || sleep 100")
    launcher = cloud.launch()
    wait_until(lambda: cloud.count("*/*/*/followed") == 2, launcher)
    cloud.write("go")
    gcloud.suspend(*cloud.slices(), initiator)
    assert launcher.wait(100) == status and len(cloud.calls("create")) == requests and not cloud.slices()


def test_deletion_is_tried_until_it_works_even_while_listing_fails(cloud):
    cloud.python(r"printf 'No network\n%.0s' 1 2 3 4 5 > $CLOUD/errors-list")
    cloud.write("errors-delete", *["Unavailable"] * 3)
    assert cloud.run()[0] == 0 and len(cloud.calls("delete")) > 3 and not cloud.slices()


def test_a_slice_that_is_being_provisioned_is_deleted_as_soon_as_google_allows(cloud):
    cloud.write("provisioning")
    launcher = cloud.launch()
    wait_until(lambda: cloud.count("calls") and len(cloud.calls("list")) > 3, launcher)
    launcher.terminate()
    wait_until(lambda: len(cloud.calls("delete")) > 1, launcher)
    (cloud.folder / "provisioning").unlink()
    assert launcher.wait(100) == 143 and not cloud.slices()


def test_a_slice_that_is_listed_without_a_state_is_not_taken_for_gone(cloud):
    cloud.write("provisioning")
    launcher = cloud.launch()
    wait_until(cloud.slices, launcher)
    while (state := cloud.slices()[0] / "state").read_text():
        gcloud.set_state(state.parent, "")
        time.sleep(0.2)
    launcher.terminate()
    assert launcher.wait(100) == 143 and len(cloud.calls("create")) == 1 and not cloud.slices()


def test_leaving_before_the_slice_is_gone_prints_the_command_that_deletes_it(cloud):
    cloud.write("errors-delete", *["Permission denied"] * 9999)
    launcher = cloud.launch()
    wait_until(lambda: cloud.count("calls") and len(cloud.calls("delete")) > 1, launcher)
    launcher.send_signal(signal.SIGINT)
    log = launcher.communicate(timeout=100)[1]
    assert launcher.returncode == 1 and "STILL COST MONEY" in log
    assert f"queued-resources delete {cloud.slices()[0].name} --force" in log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_launcher_lets_all_workers_save_and_deletes_the_slice(cloud, number):
    cloud.python(SAVES_ON_SIGTERM)
    launcher = cloud.launch()
    wait_until(lambda: cloud.count("up-*") == 2, launcher)
    launcher.stderr.close()  # As when Ctrl-C also ends a `tee`.
    launcher.send_signal(number)
    launcher.wait(100)
    assert launcher.returncode == 128 + number and cloud.count("saved-*") == 2 and not cloud.slices()


def test_a_lost_connection_does_not_end_a_run(cloud):
    cloud.python("until [ -e $CLOUD/go ]; do sleep 0.1; done")
    (cloud.folder / "no-following").touch()
    launcher = cloud.launch()
    wait_until(lambda: cloud.count("calls") and str(cloud.calls("ssh")).count("follow") > 5, launcher)
    (cloud.folder / "no-following").rename(cloud.folder / "go")
    finish(launcher)
    assert "worker.sh stop" not in str(cloud.calls("ssh")) and not cloud.slices()


def test_a_run_outlives_its_terminal_and_only_the_same_command_takes_it_up(cloud):
    cloud.python("echo >> $CLOUD/starts; until [ -e $CLOUD/go ]; do sleep 0.1; done; echo done")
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


def own_job(cloud):
    """For a slice of another name, since its watchdog also sees the processes of tests that run beside it."""
    return *JOB[:-1], f"gs://bucket{cloud.folder}"


@pytest.mark.slow
def test_a_slice_whose_launcher_is_gone_deletes_itself_once_idle(cloud, monkeypatch):
    monkeypatch.setenv("BERTJAX_PAUSE", "0.1")
    cloud.write("start-up")
    cloud.python("touch $CLOUD/up; sleep 10; touch $CLOUD/finished")
    launcher = cloud.launch(*own_job(cloud))
    wait_until(lambda: cloud.count("up"), launcher)
    launcher.kill()
    assert cloud.empties() and cloud.count("finished")


@pytest.mark.slow
def test_a_slice_whose_launcher_is_gone_deletes_itself_once_its_run_hangs(cloud, monkeypatch):
    monkeypatch.setenv("BERTJAX_PAUSE", "0.1")
    cloud.write("start-up")
    cloud.python(SAVES_ON_SIGTERM.replace("sleep 100", "sleep 1000"))
    launcher = cloud.launch(*own_job(cloud), options=(*OPTIONS, "--stall-minutes=5"))
    wait_until(lambda: cloud.count("up-*") == 2, launcher)
    launcher.kill()
    assert cloud.empties() and cloud.count("saved-*") == 2


@pytest.mark.slow
def test_a_preempted_run_resumes_on_a_new_slice(cloud, bucket, corpus, tmp_path, monkeypatch):
    # A slice's hosts find each other by themselves. These must be told.
    meeting = f"--coordinator 127.0.0.1:{free_port()} --num-processes 2 --process-id $WORKER"
    cloud.python(f'exec {sys.executable} "$@" {meeting}', check=REAL_CHECK)
    monkeypatch.setenv("BERTJAX_PAUSE", "0.2")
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
    gcloud.suspend(*cloud.slices())
    out, log = finish(launcher)
    assert "2 x CPU in 2 processes" in log and "Resuming after step" in log
    assert len(cloud.calls("create")) == 2 and not cloud.slices()

    last_step = [sys.executable, SCRIPT.with_name("last_step.py"), "gs://bucket/run"]
    assert subprocess.check_output(last_step, text=True) == "60\n"
    finish(command("export", "gs://bucket/run", "--out", tmp_path / "hf"))
    finish(command("pretrain", corpus.path, "--out", tmp_path / "alone", *settings))
    assert json.loads(out)["mlm_loss"] == pytest.approx(
        read_records(tmp_path / "alone")[-1]["mlm_loss"], 1e-4
    )
    assert_trees_close(weights(tmp_path / "hf"), weights(tmp_path / "alone"), 1e-4)
