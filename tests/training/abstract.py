"""A whole pretraining step without any arrays, for lowering and compiling it.

As a script it takes `text` or `bytes` and some settings, and prints that of each step as compiled here.
"""

import ast
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding

import bertjax as bj
from bertjax.config.defaults import make_recipe
from bertjax.config.settings import PretrainSettings
from bertjax.model.families.catalog import family_of
from bertjax.model.network import abstract_network
from bertjax.objectives.catalog import needs_of, work_of
from bertjax.objectives.job import Pretraining
from bertjax.objectives.sampled_softmax import Sampler
from bertjax.system import cost, runtime
from bertjax.training.optimizers.chain import optimizer_chain
from bertjax.training.sharding import BY_ROW, Layout
from bertjax.training.step import Program, State
from bertjax.weights import weights_of
from bertjax.workflows.devices import network_options
from tests.helpers import numbered_split


def recipe_of(**settings):
    return make_recipe(PretrainSettings(**settings), needs_of("mlm+nsp"), None)


def chosen_execution(hardware, **settings):
    recipe = recipe_of(**settings)
    return cost.choose(work_of(recipe.model, recipe.phases[0]), hardware, PretrainSettings(**settings))


def traced_step(execution, layout, optimizer="adamw"):
    """The step as `pretrain` would build it, and its state."""
    work, dtype = execution.work, network_options(execution)["dtype"]
    config, role = bj.OptimizerConfig(optimizer=optimizer), family_of(work.model).role
    optimizer = optimizer_chain(config, role, dtype, layout.share_out)
    candidates = recipe_of(layers=work.model.layers, width=work.model.width, recipe="fast").candidates
    sampler = Sampler(np.ones(work.model.vocab_size), candidates) if config.optimizer == "muon" else None
    network = abstract_network(work.model, ["mlm", "nsp"], **network_options(execution))
    weights = weights_of(network)
    state = layout.abstract(State(weights, jax.eval_shape(optimizer.init, weights)))
    rows = bj.Rows(*numbered_split([[25] * 80] * 3), bj.RowConfig(seq_len=work.length))
    by_row = NamedSharding(layout.mesh, BY_ROW)
    batch = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((work.rows, *array.shape[1:]), array.dtype, sharding=by_row),
        rows.batch(np.arange(1)),
    )
    return Program(
        network, Pretraining(rows, work.rows, sampler=sampler), layout, execution.microbatches
    ).trace(optimizer, state, {}, batch), state


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        settings = ast.literal_eval(argument)
        execution = chosen_execution(runtime.hardware(), **settings)
        optimizer = "muon" if settings.get("recipe") == "fast" else "adamw"
        compiled = traced_step(execution, Layout.of_all_hosts(execution.fsdp), optimizer)[0].lower().compile()
        print(compiled.as_text() if sys.argv[1] == "text" else runtime.bytes_needed(compiled))
