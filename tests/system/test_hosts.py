"""Real processes, which meet on loopback."""

import json
import re
import signal
import sys

import pytest

import bertjax as bj
from bertjax.config.settings import RunSettings
from bertjax.system import hosts as cluster
from bertjax.training.reporting.metrics import read_records
from bertjax.training.reporting.progress import Display
from tests.helpers import SMALL_RUN, assert_trees_close, cut_back, finish, flags, hosts, lively_bert, weights

SETTINGS = SMALL_RUN | {"precision": "float32", "layers": 2, "batch_size": 7, "log_every": 1}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    bj.pretrain(corpus, out=folder, **SETTINGS)
    return folder


def assert_same_run(actual, expected):
    for ours, theirs in zip(read_records(actual), read_records(expected), strict=True):
        names = theirs.keys() - {"tokens_per_second", "seconds"}
        assert {name: ours[name] for name in names} == pytest.approx({n: theirs[n] for n in names}, abs=2e-5)
    assert_trees_close(weights(actual), weights(expected), 2e-5)


@pytest.mark.parametrize(
    ("count", "devices", "changes"),
    [
        (2, 1, {"fsdp": 2}),
        pytest.param(4, 1, {}, marks=slow),
        pytest.param(2, 2, {"fsdp": 4, "accumulate": 2, "remat": "on"}, marks=slow),
    ],
)
def test_several_processes_give_the_loss_curve_of_one(alone, toy_file, tmp_path, count, devices, changes):
    arguments = "pretrain", toy_file, "--out", tmp_path, *flags(SETTINGS | changes), "--json"
    with hosts(count, *arguments, devices=devices) as processes:
        outputs, logs = zip(*map(finish, processes), strict=True)
    assert f"{count * devices} x CPU in {count} processes" in logs[0] and "step 20/20" not in logs[1]
    assert json.loads("".join(outputs))["step"] == 20
    assert_same_run(tmp_path, alone)


@slow
@pytest.mark.parametrize(("count", "fsdp"), [(3, 1), (2, 2)])
def test_a_run_goes_from_one_host_to_several_and_back(alone, corpus, tmp_path, count, fsdp):
    several = cut_back(alone, tmp_path / "several", 10)
    with hosts(
        count, "pretrain", corpus.path, "--out", several, *flags(SETTINGS | {"fsdp": fsdp})
    ) as processes:
        _, logs = zip(*map(finish, processes), strict=True)
    assert "Resuming after step 10" in logs[0]
    back = cut_back(several, tmp_path / "back", 15)
    bj.pretrain(corpus, out=back, **SETTINGS)
    for resumed in several, back:
        assert_same_run(resumed, alone)


@slow
def test_each_host_builds_only_its_own_rows(corpus, tmp_path):
    settings = flags(SETTINGS | {"steps": 2})
    with hosts(2, "pretrain", corpus.path, "--out", tmp_path, *settings, module=__name__) as processes:
        built = [re.findall("rows (.*)", finish(process)[1])[:2] for process in processes]
    assert built == [["[0 1 2 3]", "[ 7  8  9 10]"], ["[4 5 6]", "[11 12 13]"]]


@slow
def test_fine_tuning_on_two_hosts_with_fsdp_resumes_to_the_model_of_one(tmp_path, monkeypatch):
    lively_bert().export_hf(tmp_path / "start")
    rows = (f"{'bada kile ' * (n % 5)}{['moni', 'supo'][n % 2]},{n % 2}" for n in range(70))
    (tmp_path / "train.csv").write_text("\n".join(["text,label", *rows]))
    settings = {"task": "classify", "precision": "float32", "batch_size": 8, "epochs": 2, "log_every": 1}
    (tmp_path / "dev.csv").write_text("text,label\nkile moni,0\nkile supo,1\n")
    data = {name: tmp_path / f"{name}.csv" for name in ("train", "dev")}
    bj.finetune(tmp_path / "start", out=tmp_path / "one", **settings, **data)
    monkeypatch.setattr(Display, "advance", lambda _, step: step < 3 or signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        bj.finetune(tmp_path / "start", out=tmp_path / "two", **settings, **data)
    both = flags(settings | data | {"out": tmp_path / "two", "fsdp": 2})
    with hosts(2, "finetune", tmp_path / "start", *both) as processes:
        _, logs = zip(*map(finish, processes), strict=True)
    assert "Resuming after step 3" in logs[0]
    assert_same_run(tmp_path / "two", tmp_path / "one")


@slow
def test_one_hosts_mistake_stops_all_with_its_message(alone, corpus):
    with hosts(2, "pretrain", corpus.path, "--out", alone, *flags(SETTINGS | {"seed": 1})) as processes:
        logs = [process.communicate(timeout=100)[1] for process in processes]
    assert [process.returncode for process in processes] == [2, 2]
    assert all("seed=0, not 1" in log and "Traceback" not in log for log in logs)


@pytest.mark.parametrize(
    ("variables", "settings", "expected"),
    [
        ({}, {}, None),
        ({"SLURM_NTASKS": "4"}, {}, None),
        ({"SLURM_STEP_NUM_TASKS": "4"}, {"num_processes": 1}, None),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "2"}, {}, [0, 1]),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "2"}, {}, []),
    ],
)
def test_only_a_slurm_step_of_several_tasks_is_joined_unasked(monkeypatch, variables, settings, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arguments = cluster._cluster(RunSettings(**settings))
    assert (arguments and (arguments["local_device_ids"] or [])) == expected


if __name__ == "__main__":  # The command line, printing the number of each row that it builds.
    from bertjax.cli import main

    build = bj.Rows.batch
    bj.Rows.batch = lambda rows, own, *rest: print("rows", own, file=sys.stderr) or build(rows, own, *rest)
    main()
