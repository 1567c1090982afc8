import numpy as np

from bertjax.model.ops.losses import is_likeliest


def test_the_likeliest_is_the_one_that_argmax_gives_even_among_ties():
    rng = np.random.default_rng(0)
    logits, labels = rng.integers(0, 3, (20, 30, 5)).astype(np.float32), rng.integers(0, 5, (20, 30))
    np.testing.assert_array_equal(is_likeliest(logits, labels), logits.argmax(-1) == labels)
