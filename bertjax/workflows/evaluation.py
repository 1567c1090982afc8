"""evaluate: a pretrained model's scores on held-out text, or a fine-tuned one's on labelled examples."""

import tempfile
from dataclasses import fields, replace
from typing import Any

from bertjax import cost, runtime
from bertjax.bert import Bert, load
from bertjax.config import TaskConfig, as_flags
from bertjax.data import tfds
from bertjax.data.sources import Sources
from bertjax.errors import require
from bertjax.files import PathLike, as_path
from bertjax.messages import log
from bertjax.model.heads import with_precision
from bertjax.presets import Phase
from bertjax.settings import EvaluateSettings, LabelSettings, PrepareSettings, RunSettings
from bertjax.tasks.catalog import require_used, task_for
from bertjax.tasks.pretraining import SCORES, Pretraining, held_out_rows, objective_of
from bertjax.training.loop import Trainer
from bertjax.training.sharding import Layout
from bertjax.weights import weights_of
from bertjax.workflows.corpora import open_corpus
from bertjax.workflows.planning import work_of


def evaluate(model: PathLike | Bert, data: Any, **settings: Any) -> dict[str, Any]:
    """A fine-tuned model's scores on labelled data, or a pretrained one's on a corpus or raw text.

    `settings` are the fields of `EvaluateSettings`. A pretraining score whose head the model lacks is None.
    """
    chosen = EvaluateSettings.given(settings)
    bert = load(model)
    log.info("Devices: %s.", runtime.hardware())
    return _on_examples(bert, bert.task, data, chosen) if bert.task else _on_text(model, bert, data, chosen)


def _on_examples(bert: Bert, config: TaskConfig, data: Any, chosen: EvaluateSettings) -> dict[str, Any]:
    require(
        not (chosen.seq_len or chosen.eval_rows),
        "seq_len and eval_rows are for pretrained models. Try max_len.",
    )
    task = task_for(config, bert.tokenizer, max_len=chosen.max_len or config.max_len)
    require_used(config, chosen)
    examples = task.read_labelled(tfds.held_out(data), chosen).examples
    if config.kind == "squad" and config.abstains is None:
        task = task_for(task.config, bert.tokenizer, abstains=not all(each.label for each in examples))
    return {"examples": len(examples)} | bert.predictor(task, chosen).score(examples)


def _on_text(name: object, bert: Bert, data: Sources, chosen: EvaluateSettings) -> dict[str, Any]:
    require(
        "mlm" in bert.network.heads, f"{name} has no head to score: it predicts neither words nor labels."
    )
    for_labels = {each.name for each in fields(LabelSettings)} - {"encoding", "text_column"}
    stated = chosen.changed(*for_labels)
    require(not stated, f"{as_flags(stated)} would do nothing here, since {name} is scored on plain text.")
    seq_len, limit = chosen.seq_len or chosen.max_len or bert.seq_len, bert.config.max_positions
    require(seq_len <= limit, f"seq_len {seq_len} is more than the model's {limit} positions.")
    with tempfile.TemporaryDirectory() as scratch:
        reading = PrepareSettings(encoding=chosen.encoding, text_field=chosen.text_column)
        corpus = open_corpus(
            data, as_path(scratch), name, bert.tokenizer, settings=reading, all_held_out=True
        )
        rows, batch_size = held_out_rows(corpus, objective_of(bert.network), seq_len), chosen.batch_size or 32
        layout, network = (
            Layout.of_this_host(),
            with_precision(bert.network, runtime.matmul_type(chosen.precision)),
        )
        # Passes that would fit in training certainly do here.
        work = work_of(bert.config, Phase(range(1), rows.config, batch_size))
        devices = replace(runtime.hardware(), devices=layout.mesh.size)
        passes = cost.choose(work, devices, RunSettings(attention="plain", fsdp=1, remat="off")).passes
        trainer = Trainer(network, Pretraining(rows, batch_size), layout, passes)
        count = min(chosen.eval_rows or rows.per_epoch, rows.per_epoch)
        return dict.fromkeys(SCORES) | trainer.score(
            layout.place(weights_of(bert.network)), count, rows.batch
        )
