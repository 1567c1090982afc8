import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertjax.model.ops.matmul import matmul

RANDOM = np.random.default_rng(0)
# XLA picks a kernel by shape, and has none for some bfloat16 products that it has rewritten.
SHAPES = [((), 1, 1, 1), ((), 300, 16, 5000), ((), 256, 512, 64), ((3, 2), 24, 64, 128), ((1, 1), 7, 3, 9)]
SHAPES += [((), *RANDOM.choice([1, 2, 7, 8, 33, 200], 3)) for _ in range(8)]


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(("leading", "m", "k", "n"), SHAPES)
def test_bfloat16_product_and_gradients_are_those_of_the_rounded_operands(leading, m, k, n, flip):
    rng = np.random.default_rng(0)
    shapes = (*leading, m, k), (*leading, k, n), (*leading, m, n)
    a, b, upstream = (rng.normal(size=shape).astype(jnp.bfloat16).astype(np.float32) for shape in shapes)
    bias = None if leading else rng.normal(size=n).astype(np.float32)

    @jax.jit
    def run(a, b, bias, upstream):
        y, pull_back = jax.vjp(lambda *x: matmul(*x[:2], jnp.bfloat16, x[2], flip_b=flip), a, b, bias)
        return y, *pull_back(upstream)

    y, da, db, dbias = run(a, b.mT if flip else b, bias, upstream)
    pairs = [
        (y, a @ b + (0 if leading else bias)),
        (da, upstream @ b.mT),
        (db.mT if flip else db, a.mT @ upstream),
    ]
    for actual, expected in pairs + ([] if leading else [(dbias, upstream.sum(0))]):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=2**-8 * max(np.abs(expected).max(), 1))
