import jax
import numpy as np
import pytest
from flax import nnx

import bertjax as bj
from bertjax.model.network import abstract_network
from bertjax.model.sizing import encoder_parameters
from bertjax.weights import weights_of
from tests.helpers import lively_bert, lively_network

SMALL = {"vocab_size": 50, "width": 16, "heads": 2, "max_positions": 16}
IDS = np.random.default_rng(0).integers(50, size=(3, 12))
encode = nnx.jit(lambda encoder, *arguments: encoder(*arguments))


@pytest.mark.parametrize(
    ("size", "published"), [("tiny", 4_385_920), ("base", 109_482_240), ("large", 335_141_888)]
)
def test_parameter_count_is_the_published_one(size, published):
    config = bj.model_config(size)
    assert sum(weight.size for weight in weights_of(abstract_network(config, [])).values()) == published
    assert encoder_parameters(config) == published


def test_initial_weights_are_a_normal_cut_at_two_deviations():
    config = bj.model_config(vocab_size=4000, layers=1)
    weights, other = (weights_of(bj.Encoder(config, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    tokens = np.asarray(weights["embeddings.tokens"])
    normal = np.random.default_rng(0).normal(0, 0.02, 10**6)
    levels = np.linspace(0, 1, 21)
    np.testing.assert_allclose(
        np.quantile(tokens, levels), np.quantile(normal[abs(normal) < 0.04], levels), atol=2e-4
    )
    query, key = (np.ravel(weights[f"layers.0.attention.{part}.kernel"]) for part in ("query", "key"))
    for a, b in (query, key), (tokens[1:], tokens[:-1]), (tokens, np.asarray(other["embeddings.tokens"])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / np.sqrt(a.size)
    for name, array in weights.items():
        assert array.ndim == 2 or (array == name.endswith("scale")).all()


@pytest.mark.parametrize("causal", [False, True])
def test_last_layer_at_some_columns_equals_the_whole_layer_there_even_with_dropout(causal):
    encoder = lively_network(bj.model_config(**SMALL, causal=causal)).encoder
    inputs, noise = bj.Inputs.padded(IDS), bj.Noise.for_step(1, 2, np.arange(3))
    columns = np.array([[0, 5, 5], [11, 2, 0], [3, 4, 7]])
    whole = encode(encoder, inputs, None, noise)
    expected = np.take_along_axis(whole, columns[..., None], 1)
    np.testing.assert_allclose(encode(encoder, inputs, columns, noise), expected, atol=1e-5)
    assert np.abs(whole - encode(encoder, inputs)).max() > 0.1


@pytest.mark.parametrize("rates", [{"dropout": 0}, {"attention_dropout": 0}])
def test_each_kind_of_dropout_acts_alone(rates):
    encoder, inputs = lively_network(bj.model_config(**SMALL, **rates)).encoder, bj.Inputs.padded(IDS)
    noisy = encode(encoder, inputs, None, bj.Noise.for_step(1, 2, np.arange(3)))
    assert np.abs(noisy - encode(encoder, inputs)).max() > 0.01


def test_an_id_outside_the_vocabulary_is_not_silently_clamped():
    encoder = lively_network(bj.model_config(**SMALL)).encoder
    assert np.isnan(encode(encoder, bj.Inputs.padded(np.array([[1, 50]])))).all()


def test_the_encoder_trains_inside_a_users_own_module():
    class Scorer(nnx.Module):
        def __init__(self, rngs):
            self.encoder = bj.Encoder(bj.model_config(**SMALL, layers=1, pooler=False), rngs=rngs)
            self.out = nnx.Linear(16, 1, rngs=rngs)

    loss = nnx.grad(lambda model, ids: (model.out(model.encoder(bj.Inputs.padded(ids))) ** 2).sum())
    gradients = nnx.jit(loss)(Scorer(nnx.Rngs(0)), IDS)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert np.abs(gradients["encoder"]["embeddings"]["tokens"][...]).max() > 0


def test_too_long_a_row_is_an_error_also_when_compiled():
    encoder = lively_bert().network.encoder
    too_long = bj.Inputs.padded(np.ones((1, 65), int))
    with pytest.raises(bj.UsageError, match="65 tokens, and the model has 64 positions"):
        encoder(too_long)
    compiled = nnx.jit(lambda model, inputs: model(inputs))
    with pytest.raises(Exception, match="65 tokens, and the model has 64 positions"):
        compiled(encoder, too_long).block_until_ready()
    two_sequences = too_long._replace(positions=np.arange(65)[None] % 40)
    assert np.isfinite(compiled(encoder, two_sequences)).all()


def test_every_layer_multiplies_by_a_kernel_of_inputs_by_outputs():
    layer = lively_bert().network.encoder.layers[0]
    for dense, shape in (layer.up, (16, 64)), (layer.down, (64, 16)), (layer.attention.out, (16, 16)):
        x = np.random.default_rng(0).standard_normal((3, shape[0]), np.float32)
        assert dense.kernel.shape == shape
        np.testing.assert_allclose(dense(x), x @ dense.kernel[...] + dense.bias[...], atol=1e-5)
        dense.kernel[...] = np.zeros(shape, np.float32)
        np.testing.assert_array_equal(dense(x)[0], dense.bias[...])
