"""A whole pretraining step without any arrays, for lowering and compiling it."""

import jax
import numpy as np
from jax.sharding import NamedSharding

import bertjax as bj
from bertjax.config.settings import PretrainSettings
from bertjax.data.corpus.prepared import Split
from bertjax.model.families.catalog import family_of
from bertjax.model.network import abstract_network
from bertjax.objectives.catalog import work_of
from bertjax.objectives.job import Pretraining
from bertjax.objectives.sampled_softmax import Sampler
from bertjax.system import cost
from bertjax.tokenization.tokenizer import Specials
from bertjax.training.optimizers.chain import optimizer_chain
from bertjax.training.sharding import BY_ROW
from bertjax.training.step import Program, State
from bertjax.weights import weights_of
from bertjax.workflows.devices import network_options
from bertjax.workflows.pretraining import recipe_for


class AbstractStep:
    """As `pretrain` would build it on that hardware, with those settings."""

    def __init__(self, hardware, **stated):
        settings = PretrainSettings(**stated)
        self.recipe = recipe_for(settings, None)
        self.execution = cost.choose(work_of(self.recipe.model, self.recipe.phases[0]), hardware, settings)

    def trace(self, layout):
        """The step, ready to lower, and its state."""
        recipe, options = self.recipe, network_options(self.execution)
        role = family_of(recipe.model).role
        optimizer = optimizer_chain(recipe.optimizer, role, options["dtype"], layout.share_out)
        sampler = Sampler(np.ones(recipe.model.vocab_size), recipe.candidates) if recipe.candidates else None
        job = Pretraining(_any_rows(recipe.rows), recipe.batch_size, sampler=sampler)
        network = abstract_network(recipe.model, job.source.objectives, **options)
        weights = weights_of(network)
        state = layout.abstract(State(weights, jax.eval_shape(optimizer.init, weights)))
        by_row = NamedSharding(layout.mesh, BY_ROW)
        batch = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct((job.rows, *array.shape[1:]), array.dtype, sharding=by_row),
            job.source.batch([0]),
        )
        program = Program(network, job, layout, self.execution.microbatches)
        return program.trace(optimizer, state, {}, batch), state


def _any_rows(config):
    """A batch's shapes do not depend on its text."""
    sentences, documents = np.arange(0, 6001, 25), np.array([[0, 80], [80, 160], [160, 240]])
    tokenizer = bj.Tokenizer((*Specials(), "word"))
    return bj.Rows(Split(np.full(6000, len(tokenizer) - 1), sentences, documents), tokenizer, config)
