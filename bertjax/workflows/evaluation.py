"""evaluate: a pretrained model's scores on held-out text."""

import tempfile
from typing import Any

from bertjax import runtime
from bertjax.bert import Bert, load
from bertjax.config import EvaluateSettings
from bertjax.data.sources import Sources
from bertjax.errors import require
from bertjax.files import PathLike, as_path
from bertjax.messages import log
from bertjax.model.heads import abstract_network
from bertjax.tasks.pretraining import SCORES, Pretraining, held_out_rows, objective_of
from bertjax.training.loop import Trainer
from bertjax.weights import weights_of
from bertjax.workflows.common import choose_layout, open_corpus


def evaluate(model: PathLike | Bert, data: Sources, **settings: Any) -> dict[str, float | None]:
    """Loss and accuracy on a corpus's held-out part, or on raw text.

    `settings` are the fields of `EvaluateSettings`. A score whose head the model lacks is None.
    """
    chosen = EvaluateSettings.given(settings)
    runtime.set_up()
    bert = load(model)
    require("mlm" in bert.network.heads, f"{model} has no masked-word head, so it cannot be scored on text.")
    seq_len, limit = chosen.seq_len or bert.seq_len, bert.config.max_positions
    require(seq_len <= limit, f"seq_len {seq_len} is more than the model's {limit} positions.")

    with tempfile.TemporaryDirectory() as scratch:
        corpus = open_corpus(data, as_path(scratch), model, bert.tokenizer, all_held_out=True)
        rows = held_out_rows(corpus, objective_of(bert.network), seq_len)
        # The model's own function, since its name may have been registered anew.
        activation, dtype = bert.network.encoder.activation, runtime.matmul_type(chosen.precision)
        network = abstract_network(bert.config, bert.network.heads, dtype=dtype, activation=activation)
        layout = choose_layout(bert.config, rows, chosen.batch_size)
        log.info("Devices: %s.", runtime.describe_devices())
        trainer = Trainer(
            network, Pretraining(rows, rows, chosen.batch_size, final_rows=chosen.eval_rows), layout
        )
        return dict.fromkeys(SCORES) | trainer.score(layout.replicate(weights_of(bert.network)))
