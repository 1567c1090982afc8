import shlex

import pytest

from bertjax.errors import UsageError
from launch.check import check


@pytest.fixture
def paths(tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TFDS_DATA_DIR", raising=False)
    return lambda line: check(*shlex.split(line), "--out", "gs://b/run")


def test_the_paths_that_a_command_reads_are_found_wherever_they_stand(paths, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", "gs://b/tfds/")
    assert paths("pretrain --size base gs://b/c demo: --init=gs://b/m") == ["gs://b/c", "gs://b/m"]
    line = (
        "finetune google-bert/bert-base-uncased --task sst2 --train tfds:glue/sst2:train --dev 'gs://b/d *'"
    )
    assert paths(line) == ["gs://b/tfds/glue/sst2", "gs://b/d *"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pretrain corpsu", "cannot read corpsu"),
        ("pretrain demo: --init runs/a", "cannot read runs/a"),
        ("pretrain demo: --init /nowhere/a", "cannot read /nowhere/a"),
        ("pretrain tfds:wikipedia", "TFDS_DATA_DIR"),
        ("pretrain demo: --steps 0", "steps must be"),
        ("pretrain demo: --objective mlmm", "objective must be"),
        ("pretrain demo: --activation gelllu", "gelllu"),
        ("pretrain demo: --width 100 --heads 7", "heads"),
        ("pretrain demo: --import mine.py", "cannot import mine.py"),
        ("pretrain demo: --import launch/mine.py", "cannot import launch/mine.py"),
        ("finetune gs://b/m --task clasify --train gs://b/t", "task must be"),
        ("finetune gs://b/m --task ner --train gs://b/t --dev dev.csv", "cannot read dev.csv"),
        ("finetune gs://b/m --task ner --train gs://b/t --save-every 0", "save_every must be"),
    ],
)
def test_a_command_that_would_fail_on_the_workers_is_refused(paths, line, message):
    with pytest.raises(UsageError, match=message):
        paths(line)


def test_a_module_that_travels_with_the_checkout_may_be_imported(paths):
    assert paths("pretrain demo: --import launch/last_step.py") == []
