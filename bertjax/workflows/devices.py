"""Putting a training step on the devices at hand."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax

from bertjax.bert import Bert
from bertjax.config.settings import RunSettings
from bertjax.errors import require
from bertjax.messages import log
from bertjax.model.kernel_trials import is_slower, kernel_fault
from bertjax.model.network import Network, abstract_network, with_precision
from bertjax.model.ops.kernels import KERNELS, Kernel
from bertjax.objectives.distillation import Student
from bertjax.system import cost, hosts, runtime
from bertjax.training.job import Job
from bertjax.training.loop import Trainer
from bertjax.training.sharding import Layout
from bertjax.training.shared_work import SharedWork
from bertjax.weights import weights_of


def arrange(work: cost.Work, settings: RunSettings, shared: SharedWork) -> cost.Execution:
    """The same on every host. A fused kernel is used only once it has been seen to work here, and fast."""
    hardware = runtime.hardware()
    hardware = replace(hardware, memory=min(hosts.exchange(hardware.memory)))
    execution = cost.choose(work, hardware, settings)
    if execution.fused:
        case = KERNELS[hardware.platform], work.model, work.length
        faults = hosts.exchange(shared.once(case, lambda: kernel_fault(*case)))
        plain = cost.choose(work, hardware, replace(settings, attention="plain"))
        if any(faults):
            log.warning("fused attention fails here (%s), so plain is used.", next(filter(None, faults)))
            execution = plain
        elif plain == replace(execution, fused=False):  # Or the kernel is worth its saving in memory.
            slower = hosts.exchange(shared.once((is_slower, case), lambda: is_slower(*case)))
            execution = plain if all(slower) else execution
    # Only what is far beyond the estimate's error is refused. The compiler has the last word.
    require(
        replace(execution, microbatches=execution.device_rows).bytes_per_device < 1.25 * hardware.memory,
        f"this model needs about {execution.bytes_per_device / 1e9:,.1f} GB on each device for rows of "
        f"{work.length} tokens, and there are {hardware.memory / 1e9:,.1f} GB. Choose a smaller shape or "
        "length, or more devices. `bertjax plan` shows what fits.",
    )
    return execution


def network_options(execution: cost.Execution) -> dict[str, Any]:
    return {
        "dtype": runtime.matmul_type("bfloat16" if execution.bfloat16 else "float32"),
        "kernel": KERNELS[execution.hardware.platform] if execution.fused else None,
        "remat": execution.remat,
        "scan": execution.scan,
        "checks": False,
    }


def trainer_for(
    execution: cost.Execution,
    job: Job,
    like: Network,
    shared: SharedWork,
    losses: Hashable,
    teacher: Network | None = None,
) -> Trainer:
    """For a twin of the network `like`. `losses` is whatever else the job's measures depend on."""
    heads, options = tuple(like.heads), network_options(execution)
    network = abstract_network(execution.work.model, heads, activation=like.encoder.activation, **options)
    layout, kind, frozen = Layout.of_all_hosts(execution.fsdp), (execution, heads, losses), {}
    if teacher:
        network = Student(network, with_precision(teacher, options["dtype"], _kernel_for(teacher, execution)))
        frozen = {f"teacher.{name}": weight for name, weight in weights_of(teacher).items()}
    return Trainer(network, job, layout, execution.microbatches, frozen=frozen, shared=shared, kind=kind)


def _kernel_for(teacher: Network, execution: cost.Execution) -> Kernel | None:
    """The student's, if it works for the teacher's heads too."""
    kernel = network_options(execution)["kernel"]
    faults = kernel and hosts.exchange(kernel_fault(kernel, teacher.encoder.config, execution.work.length))
    return kernel if kernel and not any(faults) else None


def announce(bert: Bert, execution: cost.Execution) -> None:
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    log.info("Devices: %s%s, %s.", execution.hardware, processes, execution)
    if execution.hardware.platform != "cpu" and execution.bfloat16 and bert.config.attention_dropout:
        log.info(
            "Attention is not fused, since no fused kernel has dropout. To fuse it: --attention-dropout 0."
        )
    log.info("Model: %s.", bert)
