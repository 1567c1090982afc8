"""A whole pretraining step without any arrays, for lowering and compiling it.

As a script it takes `text` or `bytes` and some settings, and prints that of each step as compiled here.
"""

import ast
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding

import bertjax as bj
from bertjax import cost, runtime
from bertjax.model.heads import abstract_network
from bertjax.presets import make_recipe
from bertjax.settings import PretrainSettings
from bertjax.tasks.pretraining import Pretraining
from bertjax.tasks.sampling import Sampler
from bertjax.training.sharding import BY_ROW, Layout
from bertjax.training.step import Program, State
from bertjax.weights import weights_of
from bertjax.workflows.devices import network_options
from bertjax.workflows.planning import work_of
from tests.helpers import numbered_split


def chosen_way(hardware, **settings):
    chosen = PretrainSettings(**settings)
    recipe = make_recipe(chosen, "mlm+nsp", None)
    return cost.choose(work_of(recipe.model, recipe.phases[0]), hardware, chosen)


def traced_step(way, layout, optimizer="adamw"):
    """The step as `pretrain` would build it, and its state."""
    work, dtype = way.work, network_options(way)["dtype"]
    optimizer = bj.make_optimizer(bj.OptimizerConfig(optimizer=optimizer), dtype, layout.share_out)
    sampler = Sampler(np.ones(work.model.vocab_size), work.candidates) if work.candidates else None
    network = abstract_network(work.model, ["mlm", "nsp"], **network_options(way))
    weights = weights_of(network)
    state = layout.abstract(State(weights, jax.eval_shape(optimizer.init, weights)))
    rows = bj.Rows(*numbered_split([[25] * 80] * 3), bj.RowConfig(seq_len=work.length))
    by_row = NamedSharding(layout.mesh, BY_ROW)
    batch = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct((work.rows, *each.shape[1:]), each.dtype, sharding=by_row),
        rows.batch(np.arange(1)),
    )
    return Program(network, Pretraining(rows, 0, sampler=sampler).measure, layout, way.passes).trace(
        optimizer, state, batch
    ), state


if __name__ == "__main__":
    for each in sys.argv[2:]:
        settings = ast.literal_eval(each)
        way = chosen_way(runtime.hardware(), **settings)
        optimizer = "muon" if settings.get("recipe") == "fast" else "adamw"
        compiled = traced_step(way, Layout.of_all_hosts(way.fsdp), optimizer)[0].lower().compile()
        print(compiled.as_text() if sys.argv[1] == "text" else runtime.bytes_needed(compiled))
