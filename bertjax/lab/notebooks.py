"""What a notebook needs before it trains."""

import sys
from pathlib import Path

from bertjax.messages import log
from bertjax.system import runtime


def workspace(name: str) -> Path:
    """The folder `name`, for a notebook's results: on Google Drive in Colab, whose disk does not last.

    It also says which devices JAX has found.
    """
    home = Path("runs")
    if "google.colab" in sys.modules:
        from google.colab import drive

        drive.mount("/content/drive")
        home = Path("/content/drive/MyDrive/bertjax")
    runtime.set_up()
    hardware = runtime.hardware()
    slow = " That suits only small models." if hardware.platform == "cpu" else ""
    log.info("Devices: %s.%s Results go to %s.", hardware, slow, (home / name).absolute())
    return home / name
