import math
import re

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType

from benchmarks.abstract import AbstractStep
from bertjax.model.sizing import pretraining_parameters
from bertjax.system import hardware
from bertjax.training.sharding import AXES, Layout
from tests.helpers import command, finish


def lowered(step, platform):
    """The program's text, and the step's state."""
    execution = step.execution
    shape = execution.hardware.devices // execution.fsdp, execution.fsdp
    traced, state = step.trace(Layout(AbstractMesh(shape, AXES, (AxisType.Auto,) * 2)))
    return traced.lower(lowering_platforms=(platform,)).as_text(), state


@pytest.mark.parametrize(("size", "chips"), [("base", 8), ("base", 256), ("large", 8), ("large", 256)])
def test_the_whole_step_lowers_for_a_tpu_slice_with_its_state_divided(monkeypatch, size, chips):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    settings = {"size": size, "batch_size": 256, "seq_len": 512, "fsdp": chips}
    step = AbstractStep(hardware.named(f"v5e-{chips}"), **settings)
    program, state = lowered(step, "tpu")
    assert f"mhlo.num_partitions = {chips}" in program
    assert "splash_mha_fwd" in program and "splash_mha_dkv" in program
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert sum("xbf16>" in product for product in products) > 0.9 * len(products)
    assert "x30592xbf16>" in program

    held = sum(4 * math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(state))
    # Vectors stay whole. They are a thousandth of the weights.
    assert 1 / chips < held / (12 * pretraining_parameters(step.recipe.model)) < 1 / chips + 0.002


def test_the_fast_recipe_lowers_for_a_pod_with_muon_shared_out(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    step = AbstractStep(hardware.named("v5e-64"), size="mini", recipe="fast", batch_size=256, fsdp=8)
    program, _ = lowered(step, "tpu")
    assert "splash_mha_fwd" in program and "x30592x" not in program
    # 18 square matrices go to 16 chips, and 8 wide ones to 8.
    assert '"data"=4, "fsdp"=16' in program and re.search(r"sharding_constraint.*8x256x1024", program)


def test_the_whole_step_lowers_for_gpus(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # Plain, since JAX asks cuDNN for its version before it lowers that kernel.
    step = AbstractStep(hardware.named("h100-8"), size="mini", fsdp=2, accumulate=2, attention="plain")
    program, _ = lowered(step, "cuda")
    # Only the tokens' table, and not those of positions and types, gets its gradient by a scatter.
    scattered = set(re.findall(r"\}\) : \(tensor<(\d+)x256xf32>, tensor<[\dx]+xi32>", program))
    assert scattered == {"30522"}
    assert "x30592xbf16>" in program and "all_gather" in program


def test_the_program_does_not_grow_with_the_layers_of_a_deep_model():
    def products(layers):
        return lowered(AbstractStep(hardware.named("v5e-8"), layers=layers, recipe="paper"), "tpu")[0].count(
            "dot_"
        )

    assert products(24) == products(48) <= products(2)


@pytest.mark.parametrize("size", ["tiny", pytest.param("base", marks=pytest.mark.slow)])
def test_compiled_for_eight_devices_only_weights_and_sums_pass_between_them(size):
    # No side of a weight is a multiple of 11 or 13, so any array by row or by column stands out.
    flags = f"{{'size': {size!r}, 'batch_size': 88, 'seq_len': 104, 'fsdp': 4, 'accumulate': 1}}"
    program, _ = finish(command("text", flags, module="tests.training.abstract", devices=8))
    found = re.findall(r"= (.+?) (all-\w+|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\(", program)
    assert {"all-gather", "reduce-scatter", "all-reduce"} == {kind for _, kind in found}
    sides = {
        int(n) for types, _ in found for shape in re.findall(r"\[([\d,]+)\]", types) for n in shape.split(",")
    }
    assert 30_522 in sides and not [side for side in sides if side % 11 == 0 or side % 13 == 0]
