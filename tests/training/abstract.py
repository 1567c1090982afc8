"""A whole pretraining step without any arrays, for lowering and compiling it."""

import jax
import numpy as np
from jax.sharding import NamedSharding

import bertjax as bj
from bertjax.model.heads import abstract_network
from bertjax.tasks.pretraining import Pretraining, heads_for
from bertjax.training.sharding import BY_ROW
from bertjax.training.step import Program, State
from bertjax.weights import weights_of
from bertjax.workflows.devices import network_options
from tests.helpers import numbered_split


def traced_step(way, layout, objective="mlm+nsp"):
    """The step as `pretrain` would build it, and its state."""
    work, optimizer = way.work, bj.make_optimizer(bj.OptimizerConfig())
    network = abstract_network(work.model, heads_for(objective), **network_options(way))
    weights = weights_of(network)
    state = layout.abstract(State(weights, jax.eval_shape(optimizer.init, weights)))
    rows = bj.Rows(*numbered_split([[25] * 80] * 3), bj.RowConfig(objective, work.length))
    by_row = NamedSharding(layout.mesh, BY_ROW)
    batch = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct((work.rows, *each.shape[1:]), each.dtype, sharding=by_row),
        rows.batch(np.arange(1)),
    )
    return Program(network, Pretraining.measure, layout, way.passes).trace(optimizer, state, batch), state
