"""plan: what a pretraining run would need, before anything is rented."""

import math
import os
import re
from typing import TYPE_CHECKING, Any

from bertjax import cost, hardware
from bertjax.config import ModelConfig, Objective
from bertjax.data.corpus import is_corpus, read_corpus_manifest
from bertjax.data.sources import Sources, as_list, is_name
from bertjax.errors import require
from bertjax.files import PathLike, as_path
from bertjax.presets import Phase, make_recipe
from bertjax.settings import PlanSettings

if TYPE_CHECKING:
    from bertjax.bert import Bert


def work_of(model: ModelConfig, phase: Phase) -> cost.Work:
    """A step of the phase, taking a row to hold about two sequences."""
    rows = phase.rows
    predicted = rows.seq_len if rows.objective == "ltr" else math.ceil(rows.mask_rate * rows.seq_len)
    return cost.Work(
        model, phase.batch_size, rows.seq_len, predicted, predicted + 2 * model.pooler, phase.candidates
    )


def plan(
    corpus: Sources = (),
    *,
    out: PathLike | None = None,
    init: "PathLike | Bert | None" = None,
    **settings: Any,
) -> dict[str, Any]:
    """Parameters, FLOPs, memory, hours and cost of `pretrain` with the same arguments. It writes nothing.

    `settings` are the fields of `PlanSettings`. Of `corpus` it reads only the summary.
    """
    if callable(settings.get("activation")):
        del settings["activation"]
    chosen = PlanSettings.given(settings)
    devices = hardware.named(chosen.accelerator) if chosen.accelerator else _this_machine()
    start, objective = _start(init)
    summary = _summary(corpus)
    known = chosen.vocab_size or (start.vocab_size if start else summary.get("vocab_size"))
    recipe = make_recipe(chosen, chosen.objective or objective, start, known, summary.get("tokens", math.inf))
    model = recipe.model

    phases: list[dict[str, Any]] = []
    for phase in recipe.phases:
        way, steps = cost.choose(work_of(model, phase), devices, chosen), len(phase.steps)
        seconds = way.seconds(chosen.utilisation)
        require(seconds, f"the speed of {devices.name} is not known. Name an --accelerator like it.")
        phases.append(
            {"steps": steps, "batch_size": phase.batch_size, "seq_len": phase.rows.seq_len}
            | {"fsdp": way.fsdp, "accumulate": way.passes, "remat": way.remat, "execution": str(way)}
            | {"bytes_per_device": way.bytes_per_device, "fits": way.fits}
            | {"flops": steps * phase.batch_size * way.work.row_flops, "hours": steps * (seconds or 0) / 3600}
        )
    hours = sum(each["hours"] for each in phases)
    tokens = sum(each["steps"] * each["batch_size"] * each["seq_len"] for each in phases)
    return {
        "accelerator": str(devices),
        "devices": devices.devices,
        "parameters": cost.pretraining_parameters(model),
        "encoder_parameters": cost.encoder_parameters(model),
        "tokens": tokens,
        "epochs": tokens / summary["tokens"] if summary.get("tokens") else None,
        "flops": sum(each["flops"] for each in phases),
        "bytes_per_device": max(each["bytes_per_device"] for each in phases),
        "device_bytes": devices.memory,
        "fits": all(each["fits"] for each in phases),
        "hours": hours,
        "cost": None if chosen.price is None else hours * chosen.price,
        "phases": phases,
        "assumptions": _assumptions(chosen, way, model.vocab_size if not known else None, recipe.phases),
    }


def _this_machine() -> hardware.Hardware:
    from bertjax import runtime  # JAX is imported only if it must be.

    return runtime.hardware()


def _start(init: "PathLike | Bert | None") -> tuple[ModelConfig | None, Objective]:
    if init is None:
        return None, "mlm+nsp"
    from bertjax.bert import load
    from bertjax.tasks.pretraining import objective_of

    start = load(init)
    return start.config, objective_of(start.network)


def _summary(corpus: Sources) -> dict[str, Any]:
    names = as_list(corpus)
    for name in map(os.fspath, filter(is_name, names)):
        require(re.search(r"[:*?[]", name) or as_path(name).exists(), f"{name} does not exist.")
    if not (names and all(is_name(each) and is_corpus(each) for each in names)):
        return {}
    summaries = [read_corpus_manifest(each)["summary"] for each in names]
    return summaries[0] | {"tokens": sum(each["tokens"] for each in summaries)}


def _assumptions(
    chosen: PlanSettings, way: cost.Execution, guessed: int | None, phases: list[Phase]
) -> list[str]:
    devices, smallest = way.hardware, min(each.batch_size for each in phases)
    lines = {
        f"Each device does {chosen.utilisation:.0%} of {(way.peak_flops or 0) / 1e12:.3g} TFLOP/s. That is "
        "assumed, not measured, and small models or few rows a device reach less. Once a run logs its own "
        "figure, give it as --utilisation.": True,
        f"Devices exchange gradients at {cost.LINK_BYTES_PER_SECOND / 1e9:.0f} GB/s, and do not compute "
        "meanwhile.": devices.devices > 1,
        f"A batch of {smallest} rows leaves {devices.devices - smallest} devices idle. Raise --batch-size.": (
            smallest < devices.devices
        ),
        f"The vocabulary has {guessed or 0:,} tokens. Give a prepared corpus or --vocab-size.": guessed,
        f"Memory follows what XLA reports on a CPU. A step fits if it takes {cost.USABLE:.0%} of what JAX "
        "may use, or less.": True,
        "Starting, compiling, scoring, saving and preemptions are left out.": True,
        f"An hour of all {devices.devices} devices costs {chosen.price or 0:g}.": chosen.price is not None,
    }
    return [line for line, applies in lines.items() if applies]


def describe(result: dict[str, Any]) -> str:
    """What `plan` returned, for a person to read."""
    hours, verdict = result["hours"], "fits" if result["fits"] else "does NOT fit"
    days = f" ({hours / 24:,.1f} days)" * (hours > 48)
    epochs = f" ({result['epochs']:,.1f} times the corpus)" if result["epochs"] else ""
    rows = [
        ("Devices", result["accelerator"]),
        ("Parameters", f"{result['parameters']:,} ({result['encoder_parameters']:,} without the heads)"),
        *(
            ("Steps", "{steps:,} of {batch_size} x {seq_len} tokens: {execution}".format_map(each))
            for each in result["phases"]
        ),
        ("Arithmetic", "{flops:.2g} FLOPs for {tokens:,} tokens".format_map(result) + epochs),
        (
            "Memory",
            f"{result['bytes_per_device'] / 1e9:,.1f} of {result['device_bytes'] / 1e9:,.1f} GB on each "
            f"device: it {verdict}",
        ),
        ("Time", f"{hours:,.1f} hours{days}" if hours >= 1 else f"{60 * hours:.1f} minutes"),
        ("Cost", "give --price" if result["cost"] is None else f"{result['cost']:,.2f}"),
    ]
    return "\n".join(
        [*(f"{name:<12}{value}" for name, value in rows), "", "Assumptions:"]
        + [f"- {each}" for each in result["assumptions"]]
    )
