"""Refuses a command that would fail on a slice, without the network. Prints the gs:// paths that it reads."""

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from bertjax.cli import commands
from bertjax.cli.flags import parse
from bertjax.config.settings import FinetuneSettings, PretrainSettings
from bertjax.errors import UsageError, require

ROOT = Path(__file__).resolve().parents[1]
COPY_IT = "Copy it to a bucket, and give its gs:// path."


def check(name: str, *arguments: str) -> list[str]:
    """The gs:// paths that the command reads."""
    command = getattr(commands, name)
    parsed: Any = parse(command, commands.EXAMPLES[command], arguments)
    (first,), flags = parsed.run.args, parsed.run.keywords
    if name == "pretrain":
        sources, model = first, flags["init"]
    else:
        sources, model = [*flags["train"], *flags["dev"], *flags["unlabelled"]], first
    paths = [*source_paths(sources), *model_paths(model), *model_paths(flags["teacher"])]
    for module in parsed.modules:
        import_as_a_worker(module)
    if name == "pretrain":
        check_pretraining(PretrainSettings.given(flags["stated"]), from_scratch=model is None)
    else:
        FinetuneSettings.given(flags["stated"])
        check_task(flags["task"])
    return paths


def source_paths(sources: Sequence[str]) -> Iterator[str]:
    for source in sources:
        if source.startswith("tfds:"):
            folder = os.environ.get("TFDS_DATA_DIR", "")
            require(folder.startswith("gs://"), f"for {source}, set TFDS_DATA_DIR to its folder on gs://.")
            dataset = source.split(":")[1]
            yield f"{folder.rstrip('/')}/{dataset}"
        elif source != "demo:":
            require(source.startswith("gs://"), f"the workers cannot read {source}. {COPY_IT}")
            yield source


def model_paths(model: str | None) -> Iterator[str]:
    if model is None:
        return
    if model.startswith("gs://"):
        yield model
    else:
        # Any other name is the Hub's, unless it starts in a folder of this machine.
        top = os.path.expanduser(model).split("/")[0] or "/"
        require(not os.path.exists(top), f"the workers cannot read {model}. {COPY_IT}")


def import_as_a_worker(module: str) -> None:
    name = module.removesuffix(".py").replace("/", ".")
    place = ROOT.joinpath(*name.split("."))
    sent = name.startswith(("bertjax.", "launch.")) and (place.is_dir() or place.with_suffix(".py").exists())
    require(sent, f"the workers cannot import {module}. Put it in launch/, and give --import launch/NAME.py.")
    importlib.import_module(name)


def check_pretraining(settings: PretrainSettings, from_scratch: bool) -> None:
    # Imported late, so that a misspelt flag is refused without waiting for JAX.
    from bertjax.config.defaults import make_recipe
    from bertjax.model.activations import get_activation
    from bertjax.objectives.catalog import DEFAULT, needs_of

    needs = needs_of(settings.objective or DEFAULT)
    if settings.activation:
        get_activation(settings.activation)
    if from_scratch:
        make_recipe(settings, needs, start=None)


def check_task(name: str) -> None:
    from bertjax.tasks.catalog import get_task

    get_task(name)


if __name__ == "__main__":
    try:
        with redirect_stdout(sys.stderr):  # Only the paths go to stdout.
            found = check(*sys.argv[1:])
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except SystemExit:  # Also after --help, for which no slice should be rented.
        sys.exit(2)
    print(*found, sep="\n")
