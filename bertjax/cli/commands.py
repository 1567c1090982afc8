"""The commands: flags in, a workflow called, the result printed."""

import json as json_module
import os
import re
import sys
import tomllib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import tyro

import bertjax as bj
from bertjax.config.keywords import Stated
from bertjax.config.settings import (
    AblateSettings,
    EmbedSettings,
    EvaluateSettings,
    FinetuneSettings,
    PlanSettings,
    PredictSettings,
    PrepareSettings,
    PretrainSettings,
)
from bertjax.errors import require

Model = Annotated[
    str, tyro.conf.arg(metavar="MODEL", help="A run folder, a Hugging Face folder or a Hub name.")
]
File = Annotated[
    str, tyro.conf.arg(metavar="FILE", help="One text a line, or a table like those for finetune.")
]
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _show(result: dict[str, Any], json: bool) -> None:
    if json:
        print(json_module.dumps(result))
        return
    for name, value in result.items():
        if isinstance(value, int | float):
            print(
                f"{name}: {value:,.4f}"
                if isinstance(value, float) and value < 1000
                else f"{name}: {value:,.0f}"
            )


def _paths(names: Sequence[str]) -> list[Any]:
    """The library would take a list of strings that name nothing for texts."""
    from bertjax.system.files import as_path

    return [as_path(name) for name in names]


def _show_summary(model: Any, json: bool) -> None:
    _show(model.summary, json)


def _train(
    workflow: Callable[[], Any], json: bool, show: Callable[[Any, bool], None] = _show_summary
) -> None:
    from bertjax.system import hosts

    # The libraries that connect hosts greet on stdout, which is for the result alone.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        result = workflow()
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    if hosts.is_first():
        show(result, json)


def prepare(
    sources: Annotated[list[str], tyro.conf.arg(metavar="SOURCE...")],
    /,
    *,
    out: str,
    valid: tuple[str, ...] = (),
    tokenizer: str | None = None,
    stated: Annotated[Stated, PrepareSettings],
    json: bool = False,
) -> None:
    """Tokenize raw text into a corpus. The same command again goes on where it stopped.

    Args:
        sources: Files, folders, globs, corpora to join, tfds:NAME[:SPLIT], or demo: for the built-in text.
        out: The folder to create.
        valid: Text to score on. Default: about 5% of the documents are held out.
        tokenizer: Reuse the vocabulary of this model, corpus or tokenizer's file. Default: train one.
    """
    corpus = bj.prepare(_paths(sources), out=out, valid=_paths(valid), tokenizer=tokenizer, **stated)
    if json:
        _show(corpus.summary, json)


def pretrain(
    corpus: Annotated[list[str], tyro.conf.arg(metavar="CORPUS")],
    /,
    *,
    out: str,
    init: str | None = None,
    teacher: str | None = None,
    stated: Annotated[Stated, PretrainSettings],
    json: bool = False,
) -> None:
    """Pretrain a model. The same command again resumes it.

    Args:
        corpus: One or more corpora that prepare made, or sources to prepare with the defaults.
        out: The run's folder.
        init: Start from this model's weights: a run folder, a Hugging Face folder or a Hub name.
        teacher: A pretrained model with the corpus's vocabulary, whose guesses are learnt too.
    """
    _train(lambda: bj.pretrain(_paths(corpus), out=out, init=init, teacher=teacher, **stated), json)


def plan(
    corpus: Annotated[tuple[str, ...], tyro.conf.arg(metavar="CORPUS")] = (),
    /,
    *,
    out: str | None = None,
    init: str | None = None,
    teacher: str | None = None,
    stated: Annotated[Stated, PlanSettings],
    json: bool = False,
) -> None:
    """Estimate the memory, time and cost of pretrain with the same flags.

    Args:
        corpus: What prepare made. Only its summary is read.
        out: Not used. It is here so that a pretrain command needs no other change.
        init: The model whose weights the run starts from.
        teacher: The model whose guesses it learns.
    """
    from bertjax.workflows.planning import describe

    result = bj.plan(_paths(corpus), out=out, init=init, teacher=teacher, **stated)
    print(json_module.dumps(result) if json else describe(result))


def finetune(
    model: Model,
    /,
    *,
    task: str,
    train: Annotated[list[str], tyro.conf.arg(metavar="FILE...")],
    dev: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FILE...")] = (),
    out: str,
    teacher: str | None = None,
    unlabelled: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FILE...")] = (),
    embedder: str | None = None,
    stated: Annotated[Stated, FinetuneSettings],
    json: bool = False,
) -> None:
    """Fine-tune a model on labelled examples. The same command again resumes it.

    Args:
        task: classify, multilabel, regress, choice, squad, ner, embed, rerank, or a GLUE task such as sst2.
        train: CSV, TSV, JSON, JSON Lines, Parquet or CoNLL files, a folder or glob, or tfds:NAME[:SPLIT].
        dev: Examples that choose the best epoch. Default: a tenth of --train is held out.
        out: The run's folder.
        teacher: A model that is fine-tuned for the task. Its answers are learnt beside the labels.
        unlabelled: More texts for the teacher to answer, as predict takes them.
        embedder: For rerank on plain pairs: the model that mines wrong passages. Default: BM25 does.
    """
    files = {"train": train, "dev": dev, "unlabelled": unlabelled}
    given: dict[str, Any] = {name: _paths(names) or None for name, names in files.items()}
    given |= {"teacher": teacher, "embedder": embedder}
    _train(lambda: bj.finetune(model, task=task, out=out, **given, **stated), json)


def evaluate(
    model: Model,
    data: Annotated[list[str], tyro.conf.arg(metavar="DATA")],
    /,
    *,
    embedder: str | None = None,
    stated: Annotated[Stated, EvaluateSettings],
    json: bool = False,
) -> None:
    """Score a pretrained model on held-out text, or a fine-tuned one on labelled examples.

    Args:
        data: A corpus, whose held-out part is scored, raw text, labelled files, or queries and passages.
        embedder: For a reranker on plain pairs: the model that mines wrong passages. Default: BM25 does.
    """
    _show(bj.evaluate(model, _paths(data), embedder=embedder, **stated), json)


def predict(model: Model, file: File, /, *, stated: Annotated[Stated, PredictSettings]) -> None:
    """Print a fine-tuned model's predictions as JSON Lines, one for each input, in order."""
    for prediction in bj.predict(model, *_paths([file]), **stated):
        # Other scripts stay legible. The three escaped here would end a line for some readers.
        line = json_module.dumps(prediction, ensure_ascii=False).translate(_LINE_BREAKS)
        sys.stdout.buffer.write(line.encode(errors="backslashreplace") + b"\n")
    sys.stdout.flush()


def embed(
    model: Model, file: File, /, *, out: str, stated: Annotated[Stated, EmbedSettings], json: bool = False
) -> None:
    """Write a vector for each text, in order.

    Args:
        out: The .npy file to create.
    """
    _show(bj.embed(model, *_paths([file]), out=out, **stated), json)


def fill_mask(
    model: Model,
    texts: Annotated[list[str], tyro.conf.arg(metavar="TEXT...")],
    /,
    *,
    top_k: int = 5,
    json: bool = False,
) -> None:
    """Show the likeliest tokens for each [MASK].

    Args:
        texts: Texts with [MASK] in them.
        top_k: Tokens to show for each mask.
    """
    bert = bj.load(model)
    results = {text: bert.fill_mask(text, top_k) for text in texts}
    if json:
        _show(results, json)
        return
    for text, result in results.items():
        print(text)
        for guesses in result if isinstance(result[0], list) else [result]:
            print("    " + "  ".join(f"{guess['token_str']} {guess['score']:.2f}" for guess in guesses))


def export(model: Model, /, *, out: str, json: bool = False) -> None:
    """Write a folder that transformers loads.

    Args:
        out: The folder to create.
    """
    bert = bj.load(model)
    bert.export_hf(out)
    print(f"Wrote {out}.", file=sys.stderr)
    if json:
        _show({"out": out, "parameters": bert.parameters}, json)


def _tasks(given: list[list[str]]) -> dict[str, dict[str, Any]]:
    tasks: dict[str, dict[str, Any]] = {}
    for words in given:
        settings = dict(word.split("=", 1) for word in words if re.match(r"[a-z_-]+=", word))
        name, *files = [word for word in words if not re.match(r"[a-z_-]+=", word)] or [""]
        require(len(files) in (1, 2), "--task takes a name, a training file and perhaps a dev file.")
        require(
            name not in tasks, f"there are two tasks named {name}. Rename one, and add task={name} to it."
        )
        tasks[name] = dict(zip(("train", "dev"), files, strict=False))
        for setting, text in settings.items():
            try:
                value = tomllib.loads(f"value = {text}")["value"]
            except ValueError:
                value = text
            tasks[name][setting.replace("-", "_")] = value
    return tasks


def _show_results(results: Any, json: bool) -> None:
    summary = {"arms": results.arms, "target_loss": results.target_loss, "best": results.best}
    print(json_module.dumps(summary) if json else results)


def ablate(
    study: Annotated[str, tyro.conf.arg(metavar="STUDY")],
    corpus: Annotated[list[str], tyro.conf.arg(metavar="CORPUS")],
    /,
    *,
    out: str,
    task: Annotated[
        tuple[list[str], ...],
        tyro.conf.UseAppendAction,
        tyro.conf.arg(metavar="TASK TRAIN [DEV] [NAME=VALUE...]"),
    ] = (),
    init: str | None = None,
    stated: Annotated[Stated, AblateSettings],
    json: bool = False,
) -> None:
    """Compare settings over paired seeds. The same command again resumes the study.

    Args:
        study: activations, objectives, masking, sizes, finetuning, or a TOML file with a table for each arm.
        corpus: As for pretrain. For the finetuning study, a model.
        out: The study's folder.
        task: Also fine-tune each run, as in --task sst2 train.tsv dev.tsv epochs=1. It may be repeated.
        init: Start each run from this model's weights.
    """
    require(study != "finetuning" or len(corpus) == 1, "the finetuning study takes one model.")
    data = corpus[0] if study == "finetuning" else _paths(corpus)
    work = partial(bj.ablate, study, data, out=out, tasks=_tasks(list(task)), init=init, **stated)
    _train(work, json, _show_results)


def report(
    runs: Annotated[list[str], tyro.conf.arg(metavar="RUN...")],
    /,
    *,
    out: str,
    target_loss: float | None = None,
    json: bool = False,
) -> None:
    """Write one HTML page about runs or a study, finished or not.

    Args:
        runs: Runs, of which the first is the baseline, or one study.
        out: The page to write.
        target_loss: Count the steps to this held-out loss.
    """
    _show_results(bj.report(runs, out=out, target_loss=target_loss), json)


EXAMPLES: dict[Callable[..., None], str] = {
    prepare: "prepare my_documents/ --vocab-size 16000 --out corpus",
    pretrain: "pretrain corpus --recipe fast --size mini --out runs/new",
    plan: "plan --size base --steps 1000000 --accelerator v5e-16 --price 20",
    finetune: "finetune runs/mini --task classify --train train.csv --out runs/tuned",
    evaluate: "evaluate runs/reviews test.csv",
    predict: "predict runs/reviews new.txt",
    embed: "embed runs/mini new.txt --out vectors.npy",
    fill_mask: "fill-mask runs/mini 'the [MASK] was signed in 1919.'",
    export: "export runs/reviews --out reviews-hf",
    ablate: "ablate activations corpus --recipe fast --steps 2000 --out study",
    report: "report runs/mini runs/leaky --out report.html",
}
