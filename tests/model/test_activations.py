import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from transformers.activations import ACT2FN

import bertjax as bj
from bertjax.model.activations import activation_name, get_activation, sample_values


def test_leaky_relu_has_the_values_and_gradients_of_maas_et_al():
    values, pull_back = jax.vjp(get_activation("leaky_relu"), jnp.array([-100.0, -3.0, 0.0, 5.0]))
    np.testing.assert_allclose(values, [-1, -0.03, 0, 5], rtol=1e-6)
    np.testing.assert_allclose(pull_back(jnp.full(4, 2.0))[0], [0.02, 0.02, 0.02, 2], rtol=1e-6)


def test_leaky_relu_takes_a_slope_in_its_name():
    np.testing.assert_allclose(get_activation("leaky_relu:0.2")(jnp.array([-5.0, 1.0])), [-1, 1])
    assert activation_name("leaky_relu:.20") == "leaky_relu:0.2"
    assert activation_name("leaky_relu:1e-2") == "leaky_relu"


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "relu", "leaky_relu", "tanh", "sigmoid", "silu"])
def test_activation_matches_transformers(name):
    x = np.linspace(-8, 8, 401, dtype=np.float32)
    expected = ACT2FN[name.replace("gelu_tanh", "gelu_new")](torch.tensor(x))
    np.testing.assert_allclose(get_activation(name)(jnp.array(x)), expected, atol=3e-6)


@pytest.mark.parametrize("name", ["gelu_new", "leaky_relu:", "leaky_relu:nan", "relu:0.1", ""])
def test_unknown_activation_is_refused(name):
    with pytest.raises(bj.UsageError, match="leaky_relu:"):
        get_activation(name)


def test_a_function_cannot_be_stored_under_a_name_that_means_another():
    # jax.nn.gelu is the tanh form, and "gelu" is the exact one.
    for function in jax.nn.gelu, lambda x: x:
        with pytest.raises(bj.UsageError, match="register_activation"):
            activation_name(function)
    with pytest.raises(bj.UsageError, match="built-in"):
        bj.register_activation("relu", jnp.abs)


def test_the_encoder_takes_any_callable():
    config, inputs = bj.model_config(vocab_size=9, width=8), bj.Inputs.padded(np.array([[1, 2, 3]]))
    own = bj.Encoder(config, rngs=nnx.Rngs(0), activation=lambda x: jnp.maximum(x, 0))
    named = bj.Encoder(bj.model_config(vocab_size=9, width=8, activation="relu"), rngs=nnx.Rngs(0))
    default = bj.Encoder(config, rngs=nnx.Rngs(0))
    own, named, default = (nnx.jit(lambda model: model(inputs))(encoder) for encoder in (own, named, default))
    np.testing.assert_allclose(own, named, atol=1e-6)
    assert np.abs(own - default).max() > 1e-4


def test_an_activation_with_weights_or_in_numpy_is_refused():
    with pytest.raises(bj.UsageError, match="no weights"):
        bj.register_activation("prelu", nnx.PReLU())
    bj.register_activation("in_numpy", np.sin)
    with pytest.raises(bj.UsageError, match=r"jax\.numpy"):
        sample_values("in_numpy")


def test_gelu_in_bfloat16_is_exact_to_its_rounding():
    x = jnp.linspace(-6, 6, 1001).astype(jnp.bfloat16)
    tensor = torch.tensor(np.float32(x), requires_grad=True)
    expected = torch.nn.functional.gelu(tensor)
    expected.sum().backward()
    values, slopes = jax.jit(lambda x: jax.jvp(bj.get_activation("gelu"), (x,), (jnp.ones_like(x),)))(x)
    np.testing.assert_allclose(np.float32(values), expected.detach(), rtol=2**-7, atol=2**-7)
    np.testing.assert_allclose(np.float32(slopes), tensor.grad, rtol=2**-8, atol=1e-5)
