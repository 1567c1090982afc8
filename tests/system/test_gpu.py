"""What only a GPU can show. launch/gpu.sh runs it. It needs no network, tyro or sentence splitter."""

import jax
import numpy as np
import pytest

import bertjax as bj
from benchmarks.abstract import AbstractStep
from bertjax.model.kernel_trials import kernel_fault
from bertjax.model.ops.kernels import cudnn
from bertjax.system import runtime
from tests.helpers import lively_network
from tests.training.abstract import compiled_here
from tests.training.gradients import gradients_of, packed_rows


@pytest.fixture(autouse=True)
def gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")


@pytest.mark.parametrize(("length", "causal"), [(128, False), (512, False), (141, True)])
def test_cudnn_gives_plain_attention_and_its_gradients(length, causal):
    assert kernel_fault(cudnn, bj.model_config(causal=causal), length) is None


def test_float32_gives_the_cpus_result_and_fused_bfloat16_nearly():
    config = bj.model_config(vocab_size=1100, width=64, heads=2, attention_dropout=0)
    batch = packed_rows().batch(range(13))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = lively_network(config).encoder(batch.inputs)
    np.testing.assert_allclose(lively_network(config).encoder(batch.inputs), expected, atol=1e-3)
    exact = gradients_of(lively_network(config), batch)
    fused = gradients_of(lively_network(config, dtype="bfloat16", kernel=cudnn), batch)
    for name in exact.keys() - {name for name in exact if name.endswith("key.bias")}:
        assert np.linalg.norm(fused[name] - exact[name]) < 0.15 * np.linalg.norm(exact[name]), name


@pytest.mark.parametrize(("seq_len", "dropout"), [(128, 0), (512, 0), (512, 0.1)])
def test_the_papers_batch_fits_in_about_the_memory_that_is_planned(seq_len, dropout):
    settings = {"size": "base", "batch_size": 256, "seq_len": seq_len, "attention_dropout": dropout}
    step = AbstractStep(runtime.hardware(), **settings)
    needed, execution = runtime.bytes_needed(compiled_here(step)), step.execution
    assert needed < execution.hardware.memory and execution.bytes_per_device == pytest.approx(needed, rel=0.2)
