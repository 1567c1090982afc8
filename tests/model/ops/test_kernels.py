import time
from functools import partial

import jax
import numpy as np
import pytest
import torch

import bertjax as bj
from bertjax.config.settings import RunSettings
from bertjax.model.attention import attend
from bertjax.model.kernel_trials import kernel_fault
from bertjax.model.ops.kernels import KERNELS
from bertjax.model.sizing import step_work
from bertjax.system import hardware, runtime
from bertjax.training.shared_work import SharedWork
from bertjax.workflows import devices
from tests.helpers import assert_trees_close, lively_bert
from tests.training.gradients import gradients_of, packed_rows, small_network

INTERPRETED = {platform: partial(kernel, interpret=True) for platform, kernel in KERNELS.items()}


@pytest.mark.parametrize("platform", KERNELS)
@pytest.mark.parametrize(("length", "causal"), [(128, False), (141, True)])
def test_a_kernel_gives_pytorchs_attention_and_gradients_within_each_sequence(platform, length, causal):
    *inputs, upstream = np.random.default_rng(0).standard_normal((4, 2, length, 2, 64), np.float32)
    ids = np.stack([np.repeat([1, 2, 3, 0], [5, 90, 20, length - 115]), np.ones(length, int)])
    function = partial(attend, sequence_ids=ids, causal=causal, dtype="float32", kernel=INTERPRETED[platform])

    @jax.jit
    def results(*inputs):
        output, pull_back = jax.vjp(function, *inputs)
        return output, *pull_back(upstream)

    tensors = [torch.tensor(array, requires_grad=True) for array in inputs]
    mask = torch.tensor(ids[:, None, :, None] == ids[:, None, None, :])
    output = torch.nn.functional.scaled_dot_product_attention(
        *(tensor.transpose(1, 2) for tensor in tensors), mask.tril() if causal else mask
    ).transpose(1, 2)
    output.backward(torch.tensor(upstream))
    np.testing.assert_allclose(results(*inputs), [output.detach(), *(x.grad for x in tensors)], atol=2e-5)


@pytest.mark.parametrize(("platform", "rate"), [("tpu", 0), ("gpu", 0), ("gpu", 0.1)])
def test_a_kernel_changes_no_gradient_and_never_skips_attention_dropout(platform, rate):
    batch, used = packed_rows().batch(range(3)), []

    def kernel(*arguments):
        used.append(platform)
        return INTERPRETED[platform](*arguments)

    fused = gradients_of(small_network(attention_dropout=rate, options={"kernel": kernel}), batch)
    assert_trees_close(fused, gradients_of(small_network(attention_dropout=rate), batch), 2e-5)
    assert bool(used) == (rate == 0)


def test_a_kernel_that_is_missing_or_wrong_is_found_out():
    def across_sequences(query, key, value, ids, causal):
        return INTERPRETED["gpu"](query, key, value, ids * 0, causal)

    config = bj.model_config()
    assert kernel_fault(INTERPRETED["gpu"], config, 20) is None
    assert "differs from plain" in kernel_fault(across_sequences, config, 20)
    assert "interpret mode" in kernel_fault(KERNELS["tpu"], config, 20)


def test_a_kernel_that_loses_to_plain_attention_is_not_used(monkeypatch):
    def delayed(seconds):
        def kernel(query, key, value, ids, causal):
            jax.debug.callback(lambda: time.sleep(seconds))
            return query + key + value

        return kernel

    monkeypatch.setattr(runtime, "hardware", lambda: hardware.named("v5e-1"))
    monkeypatch.setattr(devices, "kernel_fault", lambda *_: None)
    work = step_work(bj.model_config(width=16, heads=2, attention_dropout=0), 8, 128, 20)
    for seconds, fused in (0, True), (0.3, False):
        monkeypatch.setitem(KERNELS, "tpu", delayed(seconds))
        assert devices.arrange(work, RunSettings(), SharedWork()).fused == fused


def test_prediction_in_bfloat16_is_fused_on_an_accelerator(monkeypatch):
    lengths = []

    def kernel(query, *arguments):
        lengths.append(query.shape[1])
        return INTERPRETED["gpu"](query, *arguments)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setitem(KERNELS, "gpu", kernel)
    bert, texts = lively_bert(layers=2), ["bada kile", "moni supo x y z"]
    exact = bert.embed(texts, max_len=50)
    assert not lengths
    np.testing.assert_allclose(bert.embed(texts, max_len=50, precision="bfloat16"), exact, atol=0.05)
    assert len(lengths) > 1  # The first was its trial.
