"""The command line: flags in, a workflow called, the result printed."""

import json as json_module
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import tyro

import bertjax as bj
from bertjax.config import EvaluateSettings, PrepareSettings, PretrainSettings
from bertjax.errors import UsageError

_FLAT = tyro.conf.arg(name="")
Json = Annotated[bool, tyro.conf.arg(help="Print the result as one JSON object.")]
Model = Annotated[
    str, tyro.conf.arg(metavar="MODEL", help="A run folder, a Hugging Face folder or a Hub name.")
]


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


def prepare(
    sources: Annotated[list[str], tyro.conf.arg(metavar="SOURCE...")],
    /,
    *,
    out: str,
    valid: tuple[str, ...] = (),
    tokenizer: str | None = None,
    settings: Annotated[PrepareSettings, _FLAT],
    json: Json = False,
) -> None:
    """Tokenize raw text into a corpus.

    Args:
        sources: Files, folders or globs, or demo: for the built-in corpus.
        out: The folder to create.
        valid: Text to score on. Default: about 5% of the documents are held out.
        tokenizer: Reuse the vocabulary of this model, corpus or vocab.txt. Default: train one.
    """
    corpus = bj.prepare(sources, out=out, valid=valid, tokenizer=tokenizer, **asdict(settings))
    if json:
        _show(corpus.summary, json)


def pretrain(
    corpus: Annotated[list[str], tyro.conf.arg(metavar="CORPUS")],
    /,
    *,
    out: str,
    init: str | None = None,
    settings: Annotated[PretrainSettings, _FLAT],
    json: Json = False,
) -> None:
    """Pretrain a model. The same command again resumes it.

    Args:
        corpus: What prepare made, or sources to prepare with the defaults.
        out: The run's folder.
        init: Start from this model's weights: a run folder, a Hugging Face folder or a Hub name.
    """
    _show(bj.pretrain(corpus, out=out, init=init, **asdict(settings)).summary, json)


def evaluate(
    model: Model,
    data: Annotated[list[str], tyro.conf.arg(metavar="DATA")],
    /,
    *,
    settings: Annotated[EvaluateSettings, _FLAT],
    json: Json = False,
) -> None:
    """Score a pretrained model on held-out text.

    Args:
        data: A corpus, whose held-out part is scored, or sources to score.
    """
    _show(bj.evaluate(model, data, **asdict(settings)), json)


def fill_mask(
    model: Model,
    texts: Annotated[list[str], tyro.conf.arg(metavar="TEXT...")],
    /,
    *,
    top_k: int = 5,
    json: Json = False,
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
            print("    " + "  ".join(f"{each['token_str']} {each['score']:.2f}" for each in guesses))


def export(model: Model, /, *, out: str, json: Json = False) -> None:
    """Write a folder that transformers loads.

    Args:
        out: The folder to create.
    """
    bert = bj.load(model)
    bert.export_hf(out)
    print(f"Wrote {out}.", file=sys.stderr)
    if json:
        _show({"out": out, "parameters": bert.parameters}, json)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments) == ["--version"]:
        print(f"bertjax {bj.__version__}")
        return
    commands = prepare, pretrain, evaluate, fill_mask, export
    try:
        tyro.extras.subcommand_cli_from_dict(
            {each.__name__.replace("_", "-"): each for each in commands},
            prog="bertjax",
            description="From raw text to a pretrained BERT, on JAX.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
        )
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. A training command resumes from its last checkpoint.", file=sys.stderr)
        sys.exit(130)
