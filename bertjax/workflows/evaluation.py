"""evaluate: a pretrained model's scores on held-out text, or a fine-tuned one's on labelled examples."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

from bertjax.bert import Bert, load
from bertjax.config.keywords import Stated, takes
from bertjax.config.recipes import Phase
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import EvaluateSettings, LabelSettings, PrepareSettings, RunSettings
from bertjax.config.validation import as_flags
from bertjax.data.sources import tfds
from bertjax.data.sources.finding import Sources, is_name
from bertjax.data.tables.columns import TEXTS
from bertjax.data.tables.readers import TABLE_SUFFIXES
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.model.network import with_precision
from bertjax.objectives.batches import Rows, held_out_rows
from bertjax.objectives.catalog import objective_of, objectives_in, work_of
from bertjax.objectives.job import SCORES, Pretraining
from bertjax.storage import runs
from bertjax.system import cost, runtime
from bertjax.system.files import PathLike, as_path
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.catalog import require_used, task_for
from bertjax.tasks.search.embed import Embed
from bertjax.tasks.sequence import Regression
from bertjax.training.loop import Trainer
from bertjax.training.sharding import Layout
from bertjax.weights import weights_of
from bertjax.workflows.corpora import open_corpus
from bertjax.workflows.rerankers import pairs_to_rerank, require_mining


@dataclass(frozen=True)
class _Evaluate(EvaluateSettings):
    model: PathLike | Bert
    """A run folder, a Hugging Face folder, a Hub name, or a model that is loaded."""
    data: Any
    """Labelled examples, queries with their passages or, for a pretrained model, a corpus or raw text."""
    _: KW_ONLY
    embedder: PathLike | Bert | None = None
    """For a reranker on plain pairs: the model that mines the wrong passages. Default: BM25 does."""


@takes(_Evaluate)
def evaluate(call: _Evaluate, stated: Stated) -> dict[str, Any]:
    """A model's scores. A pretraining score whose head the model lacks is None."""
    settings, bert = EvaluateSettings(**stated), load(call.model)
    log.info("Devices: %s.", runtime.hardware())
    kind = settings.task or _task_kind(bert, call.data, settings)
    require(call.embedder is None or kind == "rerank", "--embedder is only for scoring a reranker.")
    if kind is None:
        return _on_text(call.model, bert, call.data, settings)
    require(
        not (settings.seq_len or settings.eval_rows),
        "seq_len and eval_rows are for pretrained models. Try max_len.",
    )
    if kind in ("embed", "rerank"):
        return _on_pairs(
            bert, kind, call.data, None if call.embedder is None else load(call.embedder), settings
        )
    assert bert.task
    return _on_examples(bert, bert.task, call.data, settings)


def _task_kind(bert: Bert, data: Any, settings: EvaluateSettings) -> str | None:
    """None for its pretraining. A pretrained model or a released reranker takes plain pairs as a search."""
    if bert.task:
        may_rerank = bert.task.gives_logit and not settings.label_column
        plain_pairs = may_rerank and _columns_suit(bert, data, settings, without=Regression.label_names)
        return "rerank" if plain_pairs else bert.task.kind
    if settings.pair_column or (bert.embedder and not bert.network.heads):
        return "embed"
    return (
        "embed" if not settings.text_column and _columns_suit(bert, data, settings, without=TEXTS) else None
    )


def _columns_suit(bert: Bert, data: Any, settings: EvaluateSettings, without: Sequence[str]) -> bool:
    """Is it a table of pairs, `without` any of those columns? An iterator is not used up to find out."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(data, Iterator) or (
        is_name(first) and not any(map(os.fspath(first).lower().count, TABLE_SUFFIXES))
    ):
        return False
    task = Embed(TaskConfig("embed", bert.longest), bert.tokenizer)
    try:
        columns = next(task.tables(data, settings, labelled=True)).columns
        task.pair_columns(columns, settings)
    except UsageError:
        return False
    return not any(columns.has(name) for tier in without for name in tier.split())


def _on_pairs(
    bert: Bert, kind: str, data: Any, miner: Bert | None, settings: EvaluateSettings
) -> dict[str, Any]:
    task: LabelledTask = (
        bert.rerank_task(settings)
        if kind == "rerank"
        else replace(bert.search_task(settings), dimensions=settings.dimensions)
    )
    require_used(task.config, settings)
    scored = examples = task.read_labelled(tfds.held_out(data), settings).examples
    if kind == "rerank":
        require_mining(miner, examples)
        scored = pairs_to_rerank(examples, miner, bert.tokenizer)
    return {"examples": len(examples)} | bert.predictor(task, settings).score(scored)


def _on_examples(bert: Bert, config: TaskConfig, data: Any, settings: EvaluateSettings) -> dict[str, Any]:
    task = task_for(config, bert.tokenizer, max_len=settings.max_len or config.max_len)
    require_used(config, settings)
    examples = task.read_labelled(tfds.held_out(data), settings).examples
    if config.kind == "squad" and config.abstains is None:
        task = task_for(task.config, bert.tokenizer, abstains=not all(example.label for example in examples))
    return {"examples": len(examples)} | bert.predictor(task, settings).score(examples)


def _on_text(name: object, bert: Bert, data: Sources, settings: EvaluateSettings) -> dict[str, Any]:
    require(
        objectives_in(objective_of(bert.network)).keys() & set(bert.network.heads),
        f"{name} has no head to score: it predicts neither words nor labels. "
        "For its vectors, give pairs and --task embed.",
    )
    for_labels = {field.name for field in fields(LabelSettings)} - {"encoding", "text_column"}
    stated = settings.changed(*for_labels, "dimensions", "query_prompt", "passage_prompt")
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
