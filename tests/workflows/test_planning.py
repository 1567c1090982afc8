import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertjax as bj
from bertjax.cli import main
from bertjax.system import hardware
from tests.helpers import SMALL_RUN, command, finish, flags

PAPER_ON_EIGHT_CHIPS = {"recipe": "paper", "batch_size": 256, "accelerator": "v5e-8"}
CASES = {
    "tiny": (1, [{"size": "tiny"}]),
    "one device": (1, [{"size": "base", "batch_size": 8}, {"size": "mini", "precision": "float32"}]),
    "eight devices": (
        8,
        [
            {"size": "base", "batch_size": 256, "seq_len": 512, "fsdp": 8, "accumulate": 4},
            {"size": "large", "batch_size": 256, "fsdp": 4, "accumulate": 2},
            {"size": "large", "batch_size": 64, "seq_len": 512, "fsdp": 8, "accumulate": 1, "remat": "on"},
        ],
    ),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "tiny")) for n in CASES])
def test_memory_is_within_a_fifth_of_what_xla_reports(name):
    devices, cases = CASES[name]
    reported, _ = finish(command("bytes", *cases, module="tests.training.abstract", devices=devices))
    for case, needed in zip(cases, reported.split(), strict=True):
        planned = json.loads(finish(command("plan", *flags(case), "--json", devices=devices))[0])
        assert planned["bytes_per_device"] == pytest.approx(int(needed), rel=0.2), case


def test_parameters_are_those_of_the_released_models_and_of_a_real_run(run, corpus):
    # As transformers counts BertForPreTraining.
    assert bj.plan(size="base", accelerator="v4-8")["parameters"] == 110_106_428
    assert bj.plan(size="large", accelerator="v4-8")["parameters"] == 336_226_108
    assert (
        bj.plan(corpus, **SMALL_RUN)["parameters"]
        == bj.plan(init=run)["parameters"]
        == bj.load(run).parameters
    )


def test_hours_and_cost_follow_from_the_arithmetic_and_the_assumptions():
    paper = {"size": "base", "steps": 1_000_000, "phase2_seq_len": 512}
    result = bj.plan(**paper, accelerator="v5e-1", price=2, utilisation=0.5)
    assert result["tokens"] == 256 * (900_000 * 128 + 100_000 * 512)
    # The rule of thumb: 6 FLOPs for each token and each of the layers' 85 million weights.
    assert result["flops"] == pytest.approx(6 * 85e6 * result["tokens"], rel=0.1)
    assert result["hours"] == pytest.approx(result["flops"] / (0.5 * 197e12) / 3600, rel=0.1)
    assert result["cost"] == 2 * result["hours"]
    assert 1 < result["hours"] / bj.plan(**paper, accelerator="v5e-16", utilisation=0.5)["hours"] < 16


def test_muon_and_plain_attention_cost_what_they_do():
    def step(**settings):
        return bj.plan(size="base", batch_size=256, seq_len=512, steps=1, accelerator="h100", **settings)

    assert step(optimizer="muon")["flops"] - step()["flops"] == pytest.approx(1.6e12, rel=0.05)
    # benchmarks/compiled.py models 63.1 ms against 40.5.
    assert step(recipe="paper")["hours"] / step()["hours"] == pytest.approx(1.56, rel=0.2)


@pytest.mark.parametrize("accelerator", ["t4", "v3-8", "v5e-1", "l4", "h100", "v6e-256"])
@pytest.mark.parametrize("size", ["base", "large"])
def test_the_papers_largest_batch_fits_on_any_device(accelerator, size):
    assert bj.plan(size=size, batch_size=256, seq_len=512, accelerator=accelerator)["fits"]


def test_what_memory_needs_is_chosen_unless_it_is_stated():
    def execution(**settings):
        (phase,) = bj.plan(**PAPER_ON_EIGHT_CHIPS | settings)["phases"]
        return phase["fsdp"], phase["accumulate"], phase["remat"], phase["fits"]

    assert execution(size="base") == (1, 1, False, True)
    assert execution(size="base", seq_len=512) == (1, 2, False, True)
    assert execution(size="large", seq_len=4096) == (2, 8, True, True)
    assert execution(size="large", seq_len=512, fsdp=1, accumulate=1, remat="off") == (1, 1, False, False)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["base", "large"]), st.integers(1, 5000), st.integers(8, 2048), st.integers(1, 300))
def test_any_batch_fits_on_any_number_of_devices_with_no_empty_pass(size, rows, length, devices):
    (phase,) = bj.plan(size=size, batch_size=rows, seq_len=length, accelerator=f"v5e-{devices}")["phases"]
    assert phase["fits"] and devices % phase["fsdp"] == 0 and (phase["accumulate"] - 1) * devices < rows


@pytest.mark.parametrize(
    ("name", "described"),
    [
        ("v4-32", "16 x TPU v4"),
        ("v5litepod-16", "16 x TPU v5e"),
        ("8xH100", "8 x H100"),
        ("a100-80gb", "1 x A100 80"),
    ],
)
def test_slices_go_by_their_usual_names(name, described):
    assert str(hardware.named(name)).startswith(described)


@pytest.mark.parametrize(
    ("name", "message"), [("v9-8", "unknown"), ("v4-4", "counts cores"), ("a100-80", "memory or the number")]
)
def test_a_name_that_is_unknown_or_ambiguous_is_refused(name, message):
    with pytest.raises(bj.UsageError, match=message):
        bj.plan(accelerator=name)


def test_the_command_takes_a_pretrain_command_states_its_assumptions_and_writes_nothing(tmp_path, capsys):
    main(["plan", "demo:", "--out", str(tmp_path / "run"), "--size", "base", "--accelerator", "v5e-64"])
    out = capsys.readouterr().out
    assert all(part in out for part in ("64 x TPU v5e", "it fits", "40% of 197", "32 devices idle", "30,522"))
    assert not os.listdir(tmp_path)
