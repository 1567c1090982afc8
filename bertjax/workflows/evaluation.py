"""evaluate: a pretrained model's scores on held-out text, or a fine-tuned one's on labelled examples."""

import tempfile
from dataclasses import dataclass, fields, replace
from typing import Any

from bertjax.bert import Bert, load
from bertjax.config.keywords import Stated, takes
from bertjax.config.recipes import Phase
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import EvaluateSettings, LabelSettings, PrepareSettings, RunSettings
from bertjax.config.validation import as_flags
from bertjax.data.sources import tfds
from bertjax.data.sources.finding import Sources, is_name
from bertjax.errors import require
from bertjax.messages import log
from bertjax.model.network import with_precision
from bertjax.objectives.batches import Rows, held_out_rows
from bertjax.objectives.catalog import objective_of, objectives_in, work_of
from bertjax.objectives.job import SCORES, Pretraining
from bertjax.storage import runs
from bertjax.system import cost, runtime
from bertjax.system.files import PathLike, as_path
from bertjax.tasks.catalog import require_used, task_for
from bertjax.training.loop import Trainer
from bertjax.training.sharding import Layout
from bertjax.weights import weights_of
from bertjax.workflows.corpora import open_corpus


@dataclass(frozen=True)
class _Evaluate(EvaluateSettings):
    model: PathLike | Bert
    """A run folder, a Hugging Face folder, a Hub name, or a model that is loaded."""
    data: Any
    """Labelled examples or, for a pretrained model, a corpus or raw text."""


@takes(_Evaluate)
def evaluate(call: _Evaluate, stated: Stated) -> dict[str, Any]:
    """A model's scores. A pretraining score whose head the model lacks is None."""
    settings, bert = EvaluateSettings(**stated), load(call.model)
    log.info("Devices: %s.", runtime.hardware())
    if bert.task:
        return _on_examples(bert, bert.task, call.data, settings)
    return _on_text(call.model, bert, call.data, settings)


def _on_examples(bert: Bert, config: TaskConfig, data: Any, settings: EvaluateSettings) -> dict[str, Any]:
    require(
        not (settings.seq_len or settings.eval_rows),
        "seq_len and eval_rows are for pretrained models. Try max_len.",
    )
    task = task_for(config, bert.tokenizer, max_len=settings.max_len or config.max_len)
    require_used(config, settings)
    examples = task.read_labelled(tfds.held_out(data), settings).examples
    if config.kind == "squad" and config.abstains is None:
        task = task_for(task.config, bert.tokenizer, abstains=not all(example.label for example in examples))
    return {"examples": len(examples)} | bert.predictor(task, settings).score(examples)


def _on_text(name: object, bert: Bert, data: Sources, settings: EvaluateSettings) -> dict[str, Any]:
    require(
        objectives_in(objective_of(bert.network)).keys() & set(bert.network.heads),
        f"{name} has no head to score: it predicts neither words nor labels.",
    )
    for_labels = {field.name for field in fields(LabelSettings)} - {"encoding", "text_column"}
    stated = settings.changed(*for_labels)
    require(not stated, f"{as_flags(stated)} would do nothing here, since {name} is scored on plain text.")
    seq_len, limit = settings.seq_len or settings.max_len or bert.seq_len, bert.config.max_positions
    require(seq_len <= limit, f"seq_len {seq_len} is more than the model's {limit} positions.")
    with tempfile.TemporaryDirectory() as scratch:
        reading = PrepareSettings(encoding=settings.encoding, text_field=settings.text_column)
        corpus = open_corpus(
            data, as_path(scratch), name, bert.tokenizer, settings=reading, all_held_out=True
        )
        rows = held_out_rows(corpus, objective_of(bert.network), seq_len)
        batch_size = settings.batch_size or _batch_size(name, rows)
        layout, network = (
            Layout.of_this_host(),
            with_precision(bert.network, runtime.matmul_type(settings.precision)),
        )
        # Microbatches that would fit in training certainly do here.
        work = work_of(bert.config, Phase(range(1), rows.config, batch_size))
        devices = replace(runtime.hardware(), devices=layout.mesh.size)
        microbatches = cost.choose(
            work, devices, RunSettings(attention="plain", fsdp=1, remat="off")
        ).microbatches
        trainer = Trainer(network, Pretraining(rows, batch_size), layout, microbatches)
        count = min(settings.eval_rows or rows.per_epoch, rows.per_epoch)
        return dict.fromkeys(SCORES) | trainer.score(
            layout.place(weights_of(bert.network)), count, rows.batch
        )


def _batch_size(model: object, rows: Rows) -> int:
    """A loss that compares rows depends on their number, so it gets as many as in its run."""
    if not Pretraining(rows, 1).whole_batch:
        return 32
    require(is_name(model), "this model's objective sees a whole batch. Give the run's batch_size.")
    return runs.read_run_manifest(as_path(str(model)))["batch_size"]
