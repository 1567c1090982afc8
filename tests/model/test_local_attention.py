"""Attention on long rows: within a reach, and in parts."""

from functools import partial

import jax
import numpy as np
import pytest
import torch

from bertjax.model import attention
from bertjax.model.attention import attend
from bertjax.model.ops.kernels import KERNELS


def assert_gives_pytorchs(length, causal, reach=None, kernel=None):
    *inputs, upstream = np.random.default_rng(0).standard_normal((4, 2, length, 2, 8), np.float32)
    ids = np.stack([np.repeat([1, 2, 0], [5, length - 9, 4]), np.ones(length, int)])
    function = partial(attend, sequence_ids=ids, causal=causal, dtype=np.float32, kernel=kernel, reach=reach)

    @jax.jit
    def results(*inputs):
        output, pull_back = jax.vjp(function, *inputs)
        return output, *pull_back(upstream)

    tensors = [torch.tensor(array, requires_grad=True) for array in inputs]
    mask = torch.tensor(ids[:, None, :, None] == ids[:, None, None, :])
    mask = mask.triu(-(reach or length)).tril(0 if causal else reach or length)
    output = torch.nn.functional.scaled_dot_product_attention(
        *(tensor.transpose(1, 2) for tensor in tensors), mask
    ).transpose(1, 2)
    output.backward(torch.tensor(upstream))
    np.testing.assert_allclose(results(*inputs), [output.detach(), *(x.grad for x in tensors)], atol=2e-5)


@pytest.mark.parametrize(
    ("platform", "causal"), [(None, False), (None, True), ("gpu", False), ("tpu", False)]
)
def test_local_attention_gives_pytorchs_outputs_and_gradients_on_packed_rows(platform, causal):
    kernel = platform and partial(KERNELS[platform], interpret=True)
    assert_gives_pytorchs(41, causal, reach=3, kernel=kernel)


def test_a_long_rows_attention_in_parts_gives_pytorchs_too(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 100)
    monkeypatch.setattr(attention, "_PART_QUERIES", 16)
    assert_gives_pytorchs(41, causal=False)


def test_local_attention_costs_in_proportion_to_length():
    def flops(length):
        x, ids = (
            jax.ShapeDtypeStruct((1, length, 2, 64), "float32"),
            jax.ShapeDtypeStruct((1, length), "int32"),
        )
        function = jax.jit(partial(attend, causal=False, dtype=np.float32, reach=64))
        return function.lower(x, x, x, ids).cost_analysis()["flops"]

    assert flops(5120) / flops(512) == pytest.approx(10, rel=0.05)
