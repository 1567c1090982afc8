"""plan: what a pretraining run would need, before anything is rented."""

import math
import os
import re
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from bertjax.config.defaults import make_recipe
from bertjax.config.keywords import Stated, takes
from bertjax.config.recipes import Phase
from bertjax.config.schema import ModelConfig
from bertjax.config.settings import PlanSettings
from bertjax.data.corpus.prepared import is_corpus, read_corpus_manifest
from bertjax.data.sources.finding import Sources, as_list, is_name
from bertjax.errors import require
from bertjax.model.activations import Activation
from bertjax.model.families.catalog import FAMILIES
from bertjax.model.sizing import encoder_parameters, pretraining_parameters
from bertjax.objectives.catalog import needs_of, objective_of, works_of
from bertjax.system import cost, hardware, runtime
from bertjax.system.files import PathLike, as_path

if TYPE_CHECKING:
    from bertjax.bert import Bert


@dataclass(frozen=True)
class _Plan(PlanSettings):
    corpus: Sources = ()
    """What `prepare` made. Only its summary is read."""
    _: KW_ONLY
    out: PathLike | None = None
    """Not used. It is here so that a call of `pretrain` needs no other change."""
    init: "PathLike | Bert | None" = None
    """The model whose weights the run starts from."""
    teacher: "PathLike | Bert | None" = None
    """The model whose guesses it learns."""
    activation: str | Activation | None = None  # type: ignore[assignment]


@takes(_Plan)
def plan(call: _Plan, stated: Stated) -> dict[str, Any]:
    """Parameters, FLOPs, memory, hours and cost of `pretrain` with the same arguments. It writes nothing."""
    settings = PlanSettings(**{name: value for name, value in stated.items() if not callable(value)})
    devices = hardware.named(settings.accelerator) if settings.accelerator else runtime.hardware()
    start, objective = _start(call.init, settings.family or "bert")
    summary = _summary(call.corpus)
    teacher, _ = _start(call.teacher)
    kept = None if settings.new_vocabulary else start or teacher
    known = settings.vocab_size or (kept.vocab_size if kept else summary.get("vocab_size"))
    needs = needs_of(settings.objective or objective)
    recipe = make_recipe(settings, needs, start, known, summary.get("tokens", math.inf), taught=bool(teacher))
    model = recipe.model

    phases: list[dict[str, Any]] = []
    for phase, work in zip(recipe.phases, works_of(recipe, teacher), strict=True):
        execution, steps = cost.choose(work, devices, settings), len(phase.steps)
        seconds = execution.seconds(settings.utilisation)
        require(seconds, f"the speed of {devices.name} is not known. Name an --accelerator like it.")
        phases.append(
            {"steps": steps, "batch_size": phase.batch_size, "seq_len": phase.rows.seq_len}
            | {
                "fsdp": execution.fsdp,
                "accumulate": execution.microbatches,
                "remat": execution.remat,
                "execution": str(execution),
            }
            | {"bytes_per_device": execution.bytes_per_device, "fits": execution.fits}
            | {
                "flops": steps * (phase.batch_size * work.row_flops + work.optimizer_flops),
                "hours": steps * (seconds or 0) / 3600,
            }
        )
    hours = sum(phase["hours"] for phase in phases)
    tokens = sum(phase["steps"] * phase["batch_size"] * phase["seq_len"] for phase in phases)
    return {
        "accelerator": str(devices),
        "devices": devices.devices,
        "parameters": pretraining_parameters(model),
        "encoder_parameters": encoder_parameters(model),
        "tokens": tokens,
        "epochs": tokens / summary["tokens"] if summary.get("tokens") else None,
        "flops": sum(phase["flops"] for phase in phases),
        "bytes_per_device": max(phase["bytes_per_device"] for phase in phases),
        "device_bytes": devices.memory,
        "fits": all(phase["fits"] for phase in phases),
        "hours": hours,
        "cost": None if settings.price is None else hours * settings.price,
        "phases": phases,
        "assumptions": _assumptions(
            settings, execution, model.vocab_size if not known else None, recipe.phases
        ),
    }


def _start(init: "PathLike | Bert | None", family: str = "bert") -> tuple[ModelConfig | None, str]:
    if init is None:
        return None, FAMILIES[family].usual_objective
    from bertjax.bert import load  # It imports orbax, which takes a second.

    start = load(init)
    return start.config, objective_of(start.network)


def _summary(corpus: Sources) -> dict[str, Any]:
    names = as_list(corpus)
    for name in map(os.fspath, filter(is_name, names)):
        require(re.search(r"[:*?[]", name) or as_path(name).exists(), f"{name} does not exist.")
    if not (names and all(is_name(name) and is_corpus(name) for name in names)):
        return {}
    summaries = [read_corpus_manifest(name)["summary"] for name in names]
    return summaries[0] | {"tokens": sum(summary["tokens"] for summary in summaries)}


def _assumptions(
    settings: PlanSettings, execution: cost.Execution, guessed: int | None, phases: list[Phase]
) -> list[str]:
    devices, smallest = execution.hardware, min(phase.batch_size for phase in phases)
    lines = {
        f"Each device does {settings.utilisation:.0%} of {(execution.peak_flops or 0) / 1e12:.3g} TFLOP/s. "
        "That is assumed, not measured, and small models or few rows a device reach less. Once a run logs "
        "its own figure, give it as --utilisation.": True,
        f"Devices exchange gradients at {cost.LINK_BYTES_PER_SECOND / 1e9:.0f} GB/s, and do not compute "
        "meanwhile.": devices.devices > 1,
        f"A batch of {smallest} rows leaves {devices.devices - smallest} devices idle. Raise --batch-size.": (
            smallest < devices.devices
        ),
        f"The vocabulary has {guessed or 0:,} tokens. Give a prepared corpus or --vocab-size.": guessed,
        f"Memory follows what XLA reports for {'an H100' if devices.platform == 'gpu' else 'a CPU'}. A step "
        f"fits if it takes {cost.USABLE:.0%} of what JAX may use, or less.": True,
        "Starting, compiling, scoring, saving and preemptions are left out.": True,
        f"An hour of all {devices.devices} devices costs {settings.price or 0:g}.": settings.price
        is not None,
    }
    return [line for line, applies in lines.items() if applies]


def describe(result: dict[str, Any]) -> str:
    """What `plan` returned, for a person to read."""
    hours, verdict = result["hours"], "fits" if result["fits"] else "does NOT fit"
    days = f" ({hours / 24:,.1f} days)" if hours > 48 else ""
    epochs = f" ({result['epochs']:,.1f} times the corpus)" if result["epochs"] else ""
    rows = [
        ("Devices", result["accelerator"]),
        ("Parameters", f"{result['parameters']:,} ({result['encoder_parameters']:,} without the heads)"),
        *(
            ("Steps", "{steps:,} of {batch_size} x {seq_len} tokens: {execution}".format_map(phase))
            for phase in result["phases"]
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
        + [f"- {assumption}" for assumption in result["assumptions"]]
    )
