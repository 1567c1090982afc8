"""The command line. A user's mistake ends here, as one message and an exit status."""

import errno
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable, Sequence

import tyro

import bertjax as bj
from bertjax.cli.commands import EXAMPLES
from bertjax.cli.flags import parse
from bertjax.errors import UsageError


def _leave_soon(status: int) -> None:
    """On its way out, JAX waits minutes for the other hosts. They may be waiting for this one to compute."""
    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        timer = threading.Timer(10, os._exit, [status])
        timer.daemon = True
        timer.start()


def _drop_output() -> None:
    """Or Python would try again to write it as it exits, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _import(module: str) -> None:
    """By its name, as from the current folder, or by its file's."""
    folder, name = os.path.split(module.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The module's own fault, whose traceback will help.
            raise
        raise UsageError(f"--import {module}: there is no such module or file.") from None


def _summary(command: Callable[..., None]) -> Callable[[], None]:
    """Its description without its flags."""

    def summary() -> None: ...

    summary.__doc__ = command.__doc__
    return summary


def _run(arguments: list[str]) -> None:
    commands = {example.split()[0]: command for command, example in EXAMPLES.items()}
    name = arguments[0].replace("_", "-") if arguments else ""
    if name not in commands:  # For the list of commands, or the error.
        description = "From raw text to a pretrained and fine-tuned BERT, on JAX. Each command has --help."
        summaries = {name: _summary(command) for name, command in commands.items()}
        tyro.extras.subcommand_cli_from_dict(
            summaries, prog="bertjax", description=description, args=arguments
        )
    parsed = parse(commands[name], EXAMPLES[commands[name]], arguments[1:])
    for module in parsed.modules:
        _import(module)
    parsed.run()


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments) == ["--version"]:
        print(f"bertjax {bj.__version__}")
        return
    # By default Python walks all of JAX's objects again and again while examples are read.
    gc.set_threshold(100_000)
    try:
        _run(list(arguments))
        sys.stdout.flush()
    except BrokenPipeError:  # As when `head` has read enough.
        _drop_output()
        sys.exit(141)
    except (UsageError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        advice = ". Make room for --out and in TMPDIR, then run the same command again." if full else ""
        print(f"error: {error}{advice}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        _leave_soon(2)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        _leave_soon(130)
        sys.exit(130)
    except Exception:
        _leave_soon(1)
        raise
