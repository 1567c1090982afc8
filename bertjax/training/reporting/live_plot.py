"""In a notebook, the loss as it falls."""

import io
import sys
import time

from bertjax.training.reporting.metrics import Record

_SECONDS_BETWEEN_DRAWS = 5


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class LivePlot:
    """One output of the cell, drawn over and over. The runs of a study take turns in it."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": "Compiling."}, raw=True, display_id=True)
        self._drawn = 0.0

    def draw(self, records: list[Record], steps: int, caption: str) -> None:
        if records[-1]["step"] < steps and time.monotonic() < self._drawn + _SECONDS_BETWEEN_DRAWS:
            return
        from IPython.display import Image
        from matplotlib.figure import Figure

        figure, picture = Figure((6, 3), layout="constrained"), io.BytesIO()
        axes = figure.subplots()
        axes.plot(*zip(*((record["step"], record["train_loss"]) for record in records), strict=True))
        axes.set(xlabel="step", ylabel="training loss", xlim=(0, steps))
        axes.set_title(caption, fontsize=10)
        figure.savefig(picture, format="png")
        self._output.update(Image(picture.getvalue(), alt=caption))
        self._drawn = time.monotonic()
