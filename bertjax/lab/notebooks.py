"""What a notebook needs before it trains."""

import sys
from glob import glob
from importlib.util import find_spec
from pathlib import Path

import jax

from bertjax.errors import UsageError
from bertjax.messages import log
from bertjax.system import runtime


def workspace(name: str) -> Path:
    """The folder `name`, for a notebook's results: on Google Drive in Colab, whose disk does not last.

    It also says which devices JAX has found. In Colab, it stops if they lack the runtime's accelerator.
    """
    in_colab = "google.colab" in sys.modules
    runtime.set_up()
    if problem := _unseen_accelerator():
        if in_colab:
            raise UsageError(problem)
        log.warning("%s", problem)
    home = Path("runs")
    if in_colab:
        from google.colab import drive

        drive.mount("/content/drive")
        home = Path("/content/drive/MyDrive/bertjax")
    hardware = runtime.hardware()
    slow = " That suits only small models." if hardware.platform == "cpu" else ""
    log.info("Devices: %s.%s Results go to %s.", hardware, slow, (home / name).absolute())
    return home / name


def _unseen_accelerator() -> str | None:
    """What to tell the user, if this machine has one that JAX does not use and was not told to leave."""
    if glob("/dev/nvidia[0-9]*"):
        kind, extra = "GPU", "cuda13" if find_spec("jax_cuda13_plugin") else "cuda12"
    elif find_spec("libtpu") and glob("/dev/accel[0-9]*") + glob("/dev/vfio/[0-9]*"):
        kind, extra = "TPU", "tpu"
    else:
        return None
    reason = ""
    try:
        if jax.config.jax_platforms == "cpu" or jax.default_backend() != "cpu":
            return None
    except RuntimeError as error:  # As from a plugin of another version.
        reason = f"\nJAX says: {error}"
    install = f'%pip install "jax[{extra}]=={jax.__version__}"'
    return (
        f"this runtime has a {kind} that JAX does not see. Run `{install}`, restart the session, "
        f"and run all cells again. To use the CPU, set JAX_PLATFORMS=cpu.{reason}"
    )
