import jax
import numpy as np
import pytest

from bertjax.objectives.job import Pretraining
from bertjax.objectives.sampled_softmax import Sampler
from tests.training.gradients import packed_rows, small_network

COUNTS = np.random.default_rng(0).permutation(10**6 // np.arange(1, 141) ** 2)


@pytest.mark.parametrize("size", [2, 40, 139])
def test_each_token_is_drawn_as_often_as_it_is_said_to_be(size):
    tokens, logs = jax.vmap(Sampler(COUNTS, size).draw, (None, 0))(3, np.arange(20_000))
    assert tokens.shape == (20_000, size)
    # So each, counted by the inverse of that, counts once.
    counted = np.bincount(tokens.ravel(), np.exp(-logs).ravel(), 140) / 20_000
    np.testing.assert_allclose(counted, 1, atol=5 * np.sqrt(np.exp(-logs.min()) / 20_000))
    assert size < 40 or (np.sum(tokens == COUNTS.argmax(), 1) == 1).all()


def test_the_sampled_loss_estimates_the_whole_one_and_scores_are_never_sampled():
    network, batch = small_network(dropout=0, attention_dropout=0), packed_rows().batch(range(4))
    task = Pretraining(packed_rows(), 4, sampler=Sampler(COUNTS, 40))
    whole = Pretraining(packed_rows(), 4).measure(network, batch, None)["mlm"]["loss"]
    np.testing.assert_array_equal(task.measure(network, batch, None)["mlm"]["loss"], whole)
    sampled = jax.jit(
        jax.vmap(lambda step: task.measure(network, batch, (0, step, np.arange(4)))["mlm"]["loss"])
    )
    losses = np.asarray(sampled(np.arange(3000)))
    # The estimate of the softmax's denominator has no bias.
    np.testing.assert_allclose(np.log(np.exp(losses).mean(0)), whole, atol=0.03)
    assert losses.std(0).mean() > 0.05


def test_an_accelerator_draws_the_same_sample_without_a_loop(monkeypatch):
    sampler = Sampler(np.arange(1, 500), 64)
    expected = sampler.draw(1, 2).tokens
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert "while" not in jax.jit(sampler.draw).lower(1, 2).as_text()
    np.testing.assert_array_equal(sampler.draw(1, 2).tokens, expected)
