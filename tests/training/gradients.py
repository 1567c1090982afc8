"""One step's loss and gradients. Run as a script, it saves those of however many devices it has."""

import sys
from functools import partial

import jax
import numpy as np

import bertjax as bj
from bertjax.tasks.pretraining import Pretraining
from bertjax.training.sharding import Layout, all_devices
from bertjax.training.step import losses_and_gradients
from bertjax.weights import weights_of
from tests.helpers import lively_network, numbered_split


def packed_rows(objective="mlm+nsp"):
    split, tokenizer = numbered_split([[4, 3], [9], [2, 5, 6], [3], [12, 20]] * 2)
    return bj.Rows(split, tokenizer, bj.RowConfig(objective=objective, seq_len=40))


def small_network(dtype="float32", **changes):
    return lively_network(bj.model_config(vocab_size=140, width=16, heads=2, **changes), dtype=dtype)


def gradients_of(network, batch, passes=1):
    layout = Layout(all_devices(), passes)
    function = jax.jit(partial(losses_and_gradients, network, Pretraining.measure))
    losses, gradients = function(layout.replicate(weights_of(network)), layout.shard(batch), 3, 7)
    return jax.device_get(losses | gradients)


if __name__ == "__main__":
    np.savez(
        sys.argv[1],
        devices=jax.device_count(),
        **gradients_of(small_network(), packed_rows().batch(range(13))),
    )
