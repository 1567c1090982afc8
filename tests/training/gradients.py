"""One step's loss and gradients. Run as a script, it saves those of eight devices in a folder."""

import sys

import jax
import numpy as np

import bertjax as bj
from bertjax.tasks.pretraining import Pretraining
from bertjax.training.sharding import Layout
from bertjax.training.step import Program
from bertjax.weights import weights_of
from tests.helpers import lively_network, numbered_split


def packed_rows(objective="mlm+nsp"):
    split, tokenizer = numbered_split([[4, 3], [9], [2, 5, 6], [3], [12, 20]] * 2)
    return bj.Rows(split, tokenizer, bj.RowConfig(objective=objective, seq_len=40))


def small_network(dtype="float32", options=None, **changes):
    config = bj.model_config(vocab_size=140, width=16, heads=2, **changes)
    return lively_network(config, dtype=dtype, **options or {})


def gradients_of(network, batch, passes=1, fsdp=1):
    layout = Layout.of_all_hosts(fsdp)
    function = jax.jit(Program(network, Pretraining(None, 0).measure, layout, passes).gradients)
    rows = layout.shard(len(batch.inputs.token_ids), batch.only)
    losses, gradients = function(layout.place(weights_of(network)), rows, 3, 7)
    return jax.device_get(losses | gradients)


if __name__ == "__main__":
    assert jax.device_count() == 8
    batch, looped = packed_rows().batch(range(13)), {"remat": True, "scan": True}
    np.savez(f"{sys.argv[1]}/copies.npz", **gradients_of(small_network(layers=3), batch))
    np.savez(f"{sys.argv[1]}/fsdp.npz", **gradients_of(small_network(layers=3, options=looped), batch, 2, 4))
