"""Curves and diagnostics. A line is an arm's mean, and its band the range of its seeds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bertjax.lab.trials import Arms, Trial
from bertjax.rounding import divide_up

Curve = tuple[Sequence[float], Sequence[float]]
_MOST_POINTS = 400
_MOST_LAYERS = 4
_DASHES = "-", "--", ":", "-."
_BY_LAYER = {
    "never_active": "share of units never active",
    "mean_rate": "mean activation rate",
    "gradient_passed": "share of gradient passed",
    "gradient": "gradient norm below it",
}


def figures(arms: Arms, loss: str | None) -> dict[str, Figure]:
    """Those for which the runs have records."""
    # An arm's name is text, even with dollar signs in it.
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        logged = {
            name for arm in arms.values() for trial in arm.values() for r in trial.records for name in r
        }
        known = loss, "accuracy", "f1", "matthews", "pearson"
        losses = {"train_loss": "training loss"} | {
            name: f"held-out {name}" for name in [name for name in known if name and name in logged][:1]
        }
        made = {
            "Learning": _by_step(arms, losses),
            "Rate and speed": _by_step(arms, {"lr": "learning rate", "tokens_per_second": "tokens a second"}),
        }
        if depth := max(
            (len(trial.activations) for arm in arms.values() for trial in arm.values()), default=0
        ):
            made |= {
                "Activations by layer": _by_layer(arms),
                "How often units are active": _rates(arms, depth),
            }
        return made if logged else {}


def _figure(arms: Arms, panels: list[tuple[Callable[[Trial], Curve], dict[str, Any]]]) -> Figure:
    columns = min(len(arms), 3 if max(map(len, arms)) > 14 else 6)
    figure = Figure((10, 3.2 + 0.22 * divide_up(len(arms), columns)), layout="constrained")
    lines = {}
    for axes, (curve, labels) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for number, (name, arm) in enumerate(arms.items()):
            look = {"color": colormaps["tab10"](number % 10), "linestyle": _DASHES[number // 10 % 4]}
            if curves := [points for points in map(curve, arm.values()) if len(points[0])]:
                lines[name] = _band(axes, curves, look)
        if labels["xlabel"] != "activation rate":
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set(**labels)
        axes.grid(alpha=0.25)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _band(axes: Axes, curves: list[Curve], look: dict[str, Any]) -> Any:
    # As far as all seeds have come.
    x = np.array(min((curve[0] for curve in curves), key=lambda series: series[-1]), float)
    values = np.array([np.interp(x, *curve) for curve in curves])
    if len(x) > _MOST_POINTS:
        starts = np.linspace(0, len(x), _MOST_POINTS + 1).astype(int)
        x, values = (np.add.reduceat(series, starts[:-1], -1) / np.diff(starts) for series in (x, values))
    axes.fill_between(x, values.min(0), values.max(0), color=look["color"], alpha=0.2, linewidth=0)
    return axes.plot(x, values.mean(0), marker="." if len(x) <= 12 else "", linewidth=1.3, **look)[0]


def _by_step(arms: Arms, labels: dict[str, str]) -> Figure:
    def panel(name: str) -> tuple[Callable[[Trial], Curve], dict[str, Any]]:
        from_zero = {"ylim": (0, None)} if name == "tokens_per_second" else {}
        return lambda trial: trial.curve(name), {"xlabel": "step", "ylabel": labels[name]} | from_zero

    return _figure(arms, [panel(label) for label in labels])


def _by_layer(arms: Arms) -> Figure:
    def panel(name: str) -> tuple[Callable[[Trial], Curve], dict[str, Any]]:
        def curve(trial: Trial) -> Curve:
            return range(1, len(trial.activations) + 1), [
                activation[name] for activation in trial.activations.values()
            ]

        return curve, {"xlabel": "layer", "ylabel": _BY_LAYER[name]}

    return _figure(arms, [panel(measure) for measure in _BY_LAYER])


def _rates(arms: Arms, depth: int) -> Figure:
    def panel(layer: int) -> tuple[Callable[[Trial], Curve], dict[str, Any]]:
        def curve(trial: Trial) -> Curve:
            if layer >= len(trial.activations):
                return [], []
            counts = np.array(list(trial.activations.values())[layer]["rates"])
            return list((np.arange(len(counts)) + 0.5) / len(counts)), list(counts / counts.sum())

        return curve, {"xlabel": "activation rate", "ylabel": "share of units", "title": f"layer {layer + 1}"}

    layers = np.unique(np.linspace(0, depth - 1, _MOST_LAYERS).round()).astype(int)
    return _figure(arms, [panel(layer) for layer in layers])
