import jax.numpy as jnp
import numpy as np

from bertjax.model.dropout import Noise, dropout, site


def kept(seed=0, step=0, place=0, rows=range(32), rate=0.5):
    noise = site(Noise.for_step(seed, step, np.array(rows)), place)
    return np.asarray(dropout(jnp.ones((len(rows), 64, 128)), rate, noise, jnp.arange(64)[None]))


def test_dropout_drops_its_rate_and_keeps_the_mean():
    result = kept(rate=0.1)
    assert abs((result == 0).mean() - 0.1) < 0.002
    np.testing.assert_allclose(result[result != 0], 1 / 0.9, rtol=1e-6)


def test_bits_are_uncorrelated_across_every_counter():
    base = kept()
    others = [kept(seed=1), kept(step=1), kept(place=1), *(np.roll(base, 1, axis) for axis in range(3))]
    for other in others:
        assert abs(np.corrcoef(base.ravel(), other.ravel())[0, 1]) < 4 / np.sqrt(base.size)
    assert abs(np.corrcoef(kept(seed=1).ravel(), kept(step=1).ravel())[0, 1]) < 4 / np.sqrt(base.size)


def test_a_rows_bits_do_not_depend_on_the_rows_beside_it():
    np.testing.assert_array_equal(kept(rows=range(8, 12)), kept()[8:12])
