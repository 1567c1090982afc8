import jax
import numpy as np
import optax
import pytest
import torch

import bertjax as bj
from bertjax.model.network import abstract_network
from bertjax.training.optimizers.chain import clip_by_global_norm, learning_rate
from bertjax.weights import weights_of
from tests.helpers import assert_trees_close


def test_the_rate_follows_the_papers_schedule():
    schedule = learning_rate(bj.OptimizerConfig())
    rates = [schedule(step) for step in (0, 5000, 10_000, 505_000, 1_000_000)]
    np.testing.assert_allclose(rates, [0, 5e-5, 1e-4, 5e-5, 0], atol=1e-10)


@pytest.mark.parametrize(("decay", "l2", "expected"), [(0.01, 0, -0.001), (0, 0.01, -0.1)])
def test_everything_but_biases_and_layer_norm_is_decayed(decay, l2, expected):
    """Decoupled decay moves a weight by rate x decay. A coupled penalty goes through Adam: by the rate."""
    shapes = weights_of(abstract_network(bj.model_config(vocab_size=9, width=4, layers=1), ["mlm", "nsp"]))
    weights = {name: np.ones(shape.shape, np.float32) for name, shape in shapes.items()}
    optimizer = bj.make_optimizer(bj.OptimizerConfig(lr=0.1, warmup_steps=0, weight_decay=decay, l2=l2))
    updates, _ = jax.jit(lambda w: optimizer.update(optax.tree.zeros_like(w), optimizer.init(w), w))(weights)
    for name, update in updates.items():
        exempt = name.endswith(".bias") or "norm." in name
        np.testing.assert_allclose(update, 0 if exempt else expected, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize(("scale", "expected"), [(1, [0.6, 0.8]), (0.1, [0.3, 0.4]), (0, [0, 0])])
def test_clipping_bounds_the_norm_over_all_weights(scale, expected):
    clipped, _ = clip_by_global_norm(1).update([np.float32(3 * scale), np.float32(4 * scale)], ())
    np.testing.assert_allclose(clipped, expected, rtol=1e-6)


def test_lamb_follows_algorithm_2_of_you_et_al():
    rng = np.random.default_rng(0)
    weights = {"matrix": rng.standard_normal((3, 4), np.float32), "bias": np.zeros(4, np.float32)}
    config = bj.OptimizerConfig(optimizer="lamb", steps=10, lr=0.1, warmup_steps=0, clip_norm=0)
    optimizer = bj.make_optimizer(config)
    state, expected, moments = optimizer.init(weights), dict(weights), dict.fromkeys(weights, (0, 0))
    for t in range(1, 4):
        gradients = {name: rng.standard_normal(weight.shape, np.float32) for name, weight in weights.items()}
        updates, state = optimizer.update(gradients, state, weights)
        weights = optax.apply_updates(weights, updates)
        for name, x in expected.items():
            m, v = moments[name]
            m, v = moments[name] = 0.9 * m + 0.1 * gradients[name], 0.999 * v + 0.001 * gradients[name] ** 2
            direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6)
            if name == "matrix":
                direction += 0.01 * x
                direction *= np.linalg.norm(x) / np.linalg.norm(direction)
            expected[name] = x - 0.1 * (11 - t) / 10 * direction
    assert_trees_close(weights, expected, 1e-5)


def test_muon_moves_hidden_matrices_as_pytorchs_does_and_leaves_the_rest_to_adam():
    rng = np.random.default_rng(0)
    shapes = {"a.kernel": (16, 16), "b.kernel": (16, 16), "up.kernel": (16, 64), "down.weight": (16, 64)}
    shares = {"a.bias": 0.4, "pooler.kernel": 0.4, "embeddings.tokens": 0.2, "embeddings.positions": 0.02}
    shapes |= {name: (16,) if name == "a.bias" else (16, 16) for name in shares}

    def draw():
        return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def as_torch(name, array):
        return torch.tensor(array.T if name.endswith("kernel") else array)

    settings = {"optimizer": "muon", "lr": 0.1, "warmup_steps": 0, "clip_norm": 0, "position_rate": 0.1}
    optimizer, start = (
        bj.make_optimizer(bj.OptimizerConfig(weight_decay=0, embedding_rate=0.5, **settings)),
        draw(),
    )
    theirs = {name: as_torch(name, weight).requires_grad_() for name, weight in start.items()}
    peers = [torch.optim.Adam([theirs[name]], 0.1 * share, eps=1e-6) for name, share in shares.items()]
    peers.append(torch.optim.Muon([x for name, x in theirs.items() if name not in shares], 0.1, 0))
    weights, state = start, optimizer.init(start)
    for _ in range(3):
        gradients = draw()
        updates, state = optimizer.update(gradients, state, weights)
        weights = optax.apply_updates(weights, updates)
        for name, their in theirs.items():
            their.grad = as_torch(name, gradients[name])
        for peer in peers:
            peer.step()
    for name, their in theirs.items():
        ours, moved = (
            as_torch(name, np.asarray(weights[name] - start[name])),
            their - as_torch(name, start[name]),
        )
        # PyTorch iterates in bfloat16.
        assert (ours - moved).norm() < (1e-3 if name in shares else 0.04) * moved.norm(), name


def test_positions_that_learn_slowly_are_not_decayed():
    weights = {f"encoder.embeddings.{name}": np.ones((2, 2), np.float32) for name in ("positions", "tokens")}
    optimizer = bj.make_optimizer(bj.OptimizerConfig(lr=0.1, warmup_steps=0, position_rate=0.1))
    updates, _ = optimizer.update(optax.tree.zeros_like(weights), optimizer.init(weights), weights)
    np.testing.assert_allclose([updates[name][0, 0] for name in weights], [0, -0.001], 1e-6)
