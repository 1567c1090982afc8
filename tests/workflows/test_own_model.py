import jax
import numpy as np
import pytest
from flax import nnx

import bertjax as bj

INPUTS = np.random.default_rng(0).standard_normal((100, 3), np.float32)
LABELS = INPUTS @ np.float32([1, -2, 3]) + 4


def fitted(model, out, loss=lambda model, x, y: (model(x)[:, 0] - y) ** 2):
    def score(model):
        return {"loss": loss(model, INPUTS, LABELS).mean()}

    return bj.train(model, loss, INPUTS, LABELS, score=score, out=out, steps=300, lr=0.2, weight_decay=0)


def test_an_own_model_learns_and_its_run_is_known_from_anothers(tmp_path):
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    for _ in range(2):
        trained = fitted(model, tmp_path)
        np.testing.assert_allclose([*trained.kernel[:, 0], *trained.bias[...]], [1, -2, 3, 4], atol=0.01)
    assert model.bias[...] == 0 and bj.compare(tmp_path).arms[0]["loss"] < 1e-3
    with pytest.raises(bj.UsageError, match="another model, loss or score"):
        fitted(model, tmp_path, lambda model, x, y: (jax.nn.relu(model(x))[:, 0] - y) ** 2)
    with pytest.raises(bj.UsageError, match="holds your own model"):
        bj.load(tmp_path)


def test_a_mean_loss_and_state_that_would_be_lost_are_refused(tmp_path):
    with pytest.raises(bj.UsageError, match="not their mean"):
        fitted(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), tmp_path, lambda model, x, y: model(x).mean())
    with pytest.raises(bj.UsageError, match="no other state"):
        fitted(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), tmp_path)
