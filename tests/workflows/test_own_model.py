import jax
import numpy as np
import pytest
from flax import nnx

import bertjax as bj
from tests.helpers import lively_bert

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


def test_a_tree_of_arrays_learns_from_a_tree_of_inputs_and_keeps_what_is_frozen(tmp_path):
    def loss(model, inputs, labels):
        return (inputs["x"] @ model["slope"] + model["offsets"][0] * inputs["one"] - labels) ** 2

    model = {"slope": np.zeros(3, np.float32), "offsets": [np.float32(4)]}
    inputs = {"x": INPUTS, "one": np.ones(100)}
    settings = {"steps": 300, "lr": 0.2, "weight_decay": 0, "frozen": ["offsets"]}
    trained = bj.train(model, loss, inputs, LABELS, score=lambda model: {}, out=tmp_path, **settings)
    np.testing.assert_allclose(trained["slope"], [1, -2, 3], atol=0.01)
    assert trained["offsets"] == [4]


def test_an_encoder_learns_from_inputs_and_a_kernel_is_frozen_by_the_name_that_its_user_sees(tmp_path):
    def loss(encoder, inputs, labels):
        return (encoder(inputs)[:, 0, 0] - labels) ** 2

    bert = lively_bert()
    encoder, inputs, labels = bert.network.encoder, bert.inputs(["x", "y z"] * 4), np.float32([1, -1] * 4)
    settings = {"steps": 60, "lr": 0.02, "batch_size": 8, "frozen": ["layers.0.down.kernel"]}
    trained = bj.train(encoder, loss, inputs, labels, score=lambda model: {}, out=tmp_path, **settings)
    assert loss(trained, inputs, labels).mean() < 0.1 < loss(encoder, inputs, labels).mean()
    before, after = encoder.layers[0], trained.layers[0]
    np.testing.assert_array_equal(after.down.kernel[...], before.down.kernel[...])
    assert not np.allclose(after.up.kernel[...], before.up.kernel[...])
