"""One step's loss and gradients. Run as a script, it saves those of eight devices in a folder."""

import sys

import jax
import numpy as np

import bertjax as bj
from bertjax.objectives.job import Pretraining
from bertjax.training.sharding import Layout
from bertjax.training.step import Program
from bertjax.weights import weights_of
from tests.helpers import lively_network, numbered_split

FROZEN = ("encoder.layers.0.",)


def packed_rows(objective="mlm+nsp"):
    split, tokenizer = numbered_split([[4, 3], [9], [2, 5, 6], [3], [12, 20]] * 2)
    return bj.Rows(split, tokenizer, bj.RowConfig(objective=objective, seq_len=40))


def small_network(dtype="float32", options=None, heads=("mlm", "nsp"), **changes):
    config = bj.model_config(vocab_size=140, width=16, heads=2, **changes)
    return lively_network(config, heads, dtype=dtype, **options or {})


class Contrast(bj.Objective):
    """A loss that sets each sequence against all the others in the step."""

    outputs, weight = 4, 2.0

    def draw(self, rows):
        return rows.targets(rows.inputs.positions == 1, rows.token_ids)

    def loss(self, logits, targets):
        # Empty slots count too, so rows that only fill up a device or a microbatch would show.
        flat = logits.reshape(-1, self.outputs)
        return jax.nn.logsumexp(flat @ flat.T, -1).reshape(targets.weights.shape)


bj.register_objective("contrast", Contrast)


def gradients_of(network, batch, microbatches=1, fsdp=1, frozen=()):
    layout, count = Layout.of_all_hosts(fsdp), len(batch.inputs.token_ids)
    job = Pretraining(packed_rows("+".join(batch.targets)), count)
    weights = layout.place(weights_of(network))
    fixed = {name: weights.pop(name) for name in list(weights) if name.startswith(frozen)}
    function = jax.jit(Program(network, job, layout, microbatches).gradients)
    losses, gradients = function(weights, fixed, layout.shard(count, batch.only), 3, 7)
    return jax.device_get(losses | gradients)


def contrast_gradients(options=None, **division):
    network = small_network(heads=["mlm", "contrast"], options=options, pooler=False)
    return gradients_of(network, packed_rows("mlm+contrast").batch(range(13)), **division)


if __name__ == "__main__":
    assert jax.device_count() == 8
    batch, looped = packed_rows().batch(range(13)), {"remat": True, "scan": True}
    np.savez(f"{sys.argv[1]}/copies.npz", **gradients_of(small_network(layers=3), batch))
    np.savez(f"{sys.argv[1]}/fsdp.npz", **gradients_of(small_network(layers=3, options=looped), batch, 2, 4))
    np.savez(f"{sys.argv[1]}/contrast.npz", **contrast_gradients(microbatches=2, fsdp=4, frozen=FROZEN))
