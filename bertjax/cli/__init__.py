"""The command line. A user's mistake ends here, as one message and an exit status."""

import errno
import gc
import os
import sys
import threading
from collections.abc import Sequence

import tyro

import bertjax as bj
from bertjax.cli.flags import commands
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


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments) == ["--version"]:
        print(f"bertjax {bj.__version__}")
        return
    # By default Python walks all of JAX's objects again and again while examples are read.
    gc.set_threshold(100_000)
    try:
        tyro.extras.subcommand_cli_from_dict(
            commands(arguments),
            prog="bertjax",
            description="From raw text to a pretrained and fine-tuned BERT, on JAX. Each command has --help.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
        )
        sys.stdout.flush()
    except BrokenPipeError:  # As when `head` has read enough.
        _drop_output()
        sys.exit(141)
    except (UsageError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        advice = ". Make room for --out and in TMPDIR, then run the same command again." * full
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
