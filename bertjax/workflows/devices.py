"""Putting a training step on the devices at hand."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax

from bertjax import cost, hosts, runtime
from bertjax.bert import Bert
from bertjax.errors import require
from bertjax.messages import log
from bertjax.model.attention import kernel_fault
from bertjax.model.heads import abstract_network
from bertjax.model.kernels import KERNELS
from bertjax.reuse import reused
from bertjax.settings import RunSettings
from bertjax.training.loop import Trainer
from bertjax.training.sharding import Layout
from bertjax.training.task import Task


def arrange(work: cost.Work, settings: RunSettings) -> cost.Execution:
    """The same on every host. A fused kernel is used only once it has been seen to work here."""
    hardware = runtime.hardware()
    hardware = replace(hardware, memory=min(hosts.exchange(hardware.memory)))
    way = cost.choose(work, hardware, settings)
    if way.fused:
        case = KERNELS[hardware.platform], work.model, work.length
        faults = hosts.exchange(reused(case, lambda: kernel_fault(*case)))
        if any(faults):
            log.warning("fused attention fails here (%s), so plain is used.", next(filter(None, faults)))
            way = cost.choose(work, hardware, replace(settings, attention="plain"))
    # Only what is far beyond the estimate's error is refused. The compiler has the last word.
    require(
        replace(way, passes=way.device_rows).bytes_per_device < 1.25 * hardware.memory,
        f"this model needs about {way.bytes_per_device / 1e9:,.1f} GB on each device for rows of "
        f"{work.length} tokens, and there are {hardware.memory / 1e9:,.1f} GB. Choose a smaller shape or "
        "length, or more devices. `bertjax plan` shows what fits.",
    )
    return way


def network_options(way: cost.Execution) -> dict[str, Any]:
    return {
        "dtype": runtime.matmul_type("bfloat16" if way.bfloat16 else "float32"),
        "kernel": KERNELS[way.hardware.platform] if way.fused else None,
        "remat": way.remat,
        "scan": way.scan,
    }


def trainer_for(
    way: cost.Execution, task: Task, heads: tuple[str, ...], losses: Hashable = None, **options: Any
) -> Trainer:
    """`losses` is whatever `task.measure` depends on. `options` are the encoder's."""
    network = abstract_network(way.work.model, heads, **network_options(way), **options)
    return Trainer(network, task, Layout.of_all_hosts(way.fsdp), way.passes, (way, heads, losses))


def announce(bert: Bert, way: cost.Execution) -> None:
    processes = f" in {jax.process_count()} processes" * (jax.process_count() > 1)
    log.info("Devices: %s%s, %s.", way.hardware, processes, way)
    if way.hardware.platform != "cpu" and way.bfloat16 and bert.config.attention_dropout:
        log.info("Attention is not fused, since no fused kernel has dropout. To fuse it, turn that off.")
    log.info("Model: %s.", bert)
