"""Progress: a bar in a terminal, a plot in a notebook, plain lines anywhere else."""

import logging
import sys
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from bertjax.messages import log
from bertjax.training.reporting.live_plot import LivePlot, in_notebook
from bertjax.training.reporting.metrics import Record
from bertjax.training.shared_work import SharedWork


class Display:
    def __init__(self, step: int, steps: int, earlier: list[Record], shared: SharedWork) -> None:
        self._steps, shown = steps, log.isEnabledFor(logging.INFO)
        self._plot = shared.once(LivePlot, LivePlot) if shown and in_notebook() else None
        self._records = list(earlier)
        self._animated = shown and sys.stderr.isatty() and not self._plot
        columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}")
        console = Console(stderr=True, force_jupyter=False)
        self._bar = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
        self._task = self._bar.add_task("compiling", total=steps, completed=step)
        if self._animated:
            self._bar.start()

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def report(self, record: Record, seconds_per_step: float) -> None:
        left = timedelta(seconds=round((self._steps - record["step"]) * seconds_per_step))
        mfu = f"  {record['mfu']:.0%} MFU" if "mfu" in record else ""
        text = (
            f"loss {record['train_loss']:.3f}  {record['tokens_per_second']:,.0f} tokens/s{mfu}  {left} left"
        )
        self._bar.update(self._task, description=text)
        if self._plot:
            self._records.append(record)
            self._plot.draw(self._records, self._steps, text)
        elif not self._animated:
            log.info("step %d/%d  %s", record["step"], self._steps, text)

    def close(self) -> None:
        if self._animated:
            self._bar.stop()
