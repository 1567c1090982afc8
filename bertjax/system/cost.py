"""The memory and time that a step takes, and the best way to divide it among devices."""

import math
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from bertjax.config.schema import ModelConfig
from bertjax.config.settings import RunSettings
from bertjax.errors import require
from bertjax.messages import counted
from bertjax.rounding import divide_up
from bertjax.system.hardware import Hardware

USABLE = 0.85
"""The share of a device's memory that an estimate may take."""
LINK_BYTES_PER_SECOND = 100e9
_CPU_CORE_FLOPS = 200e9
"""A guess at one core's peak in bfloat16, for want of a maker's figure."""
_CPU_MICROBATCH_BYTES = 2**29
"""On a CPU, a microbatch that is larger than this and than the weights only costs memory."""
_ONE_PASS_ROWS, _ONE_PASS_BYTES = 256, 2**32
"""Even on a CPU, a batch within both is worth its memory if that saves a second forward pass."""
_UNROLLED_LAYERS = 12
_MOVED_BYTES_PER_SCORE = 28
"""To and from an accelerator's memory, if attention is not fused."""


class _Fit(NamedTuple):
    """Bytes, as fitted to XLA's reports. A pair is for each unit of a layer's vectors, and for each score."""

    looped: tuple[float, float]
    bfloat16: tuple[float, float]
    float32: tuple[float, float]
    logit: float
    stacked_parameter: float


_CPU_FIT = _Fit((22, 8), (13.5, 6), (18.5, 7.3), logit=6.2, stacked_parameter=6.8)
_GPU_FIT = _Fit((9.7, 7.4), (5.9, 4.7), (12.9, 7.9), logit=3.9, stacked_parameter=1.6)


@dataclass(frozen=True)
class Work:
    """One training step."""

    model: ModelConfig
    rows: int
    length: int
    parameters: int
    stack_parameters: int
    """Those of them that are in the layers."""
    layer_vectors: int
    """For each token, the width of the vectors that a layer keeps for the backward pass."""
    attention_maps: int
    """In a layer: how many scores each pair of tokens has."""
    row_logits: int
    row_flops: int
    optimizer_flops: int = 0
    """In its matrix products, which the devices share out."""
    frozen_parameters: int = 0
    """A teacher's."""
    whole_batch: bool = False
    """Whether the loss couples rows, so that each of several microbatches runs forwards twice."""


@dataclass(frozen=True)
class Execution:
    """One way to do that work."""

    work: Work
    hardware: Hardware
    bfloat16: bool
    fused: bool
    fsdp: int = 1
    microbatches: int = 1
    remat: bool = False

    @property
    def scan(self) -> bool:
        """A loop compiles far sooner than its layers written out, and runs a little slower.

        It also keeps XLA from recomputing all layers at once, which would save no memory.
        """
        return self.remat or self.work.model.layers > _UNROLLED_LAYERS

    @property
    def device_rows(self) -> int:
        return divide_up(self.work.rows, self.hardware.devices)

    @property
    def microbatch_rows(self) -> int:
        return divide_up(self.device_rows, self.microbatches)

    @property
    def state_bytes(self) -> int:
        """Weights, Adam's two moments and any frozen weights, on each device."""
        return (12 * self.work.parameters + 4 * self.work.frozen_parameters) // self.fsdp

    @property
    def _fit(self) -> _Fit:
        """The CPU's figures are the larger, so they stand in where no compiler has been asked."""
        fitted = self.hardware.platform == "gpu" and (self.bfloat16 or not self.scan)
        return _GPU_FIT if fitted else _CPU_FIT

    @property
    def activation_bytes(self) -> float:
        """Of one microbatch."""
        model, length, fit = self.work.model, self.work.length, self._fit
        per_unit, per_score = fit.looped if self.scan else fit.bfloat16 if self.bfloat16 else fit.float32
        vectors = per_unit * self.work.layer_vectors
        scores = 2 * length if self.fused else per_score * self.work.attention_maps * length
        if self.remat:
            per_token = 4 * model.width * model.layers + vectors + 0.45 * scores
        else:
            per_token = model.layers * (vectors + scores)
        return self.microbatch_rows * (length * per_token + fit.logit * self.work.row_logits)

    @property
    def bytes_per_device(self) -> int:
        divided, summed = self.fsdp > 1, self.microbatches > 1
        weights, layers = self.work.parameters, self.work.stack_parameters
        tables = weights - layers
        gradients = 4 * (tables + layers / (self.fsdp if self.scan else 1))
        # Rounded or gathered, and kept for the backward pass.
        copies = 3.2 * weights if (self.bfloat16 or divided) and not self.remat else 0
        stacked = self._fit.stacked_parameter * layers if self.scan else 0
        stacked_and_summed = (stacked + (4 * weights if summed else 0)) / self.fsdp
        gathered_tables = tables * (9.7 if summed else 3.8) if divided else 0
        # Gradients grow while activations are freed, so the peak lies between the larger and their sum.
        peak = (gradients**2.5 + (self.activation_bytes + copies) ** 2.5) ** 0.4
        return round(self.state_bytes + stacked_and_summed + gathered_tables + peak)

    @property
    def fits(self) -> bool:
        return self.bytes_per_device <= USABLE * self.hardware.memory

    @property
    def peak_flops(self) -> float | None:
        """Of one device, in this precision. A TPU makes a float32 product from six in bfloat16."""
        hardware = self.hardware
        if hardware.platform == "cpu":
            fast = self.bfloat16 and hardware.bfloat16
            return _CPU_CORE_FLOPS * (os.cpu_count() or 1) / hardware.devices / (1 if fast else 2)
        slowdown = 1 if self.bfloat16 or not hardware.bfloat16 else 6 if hardware.platform == "tpu" else 15
        return hardware.peak_flops and hardware.peak_flops / slowdown

    @property
    def mfu_per_token(self) -> float | None:
        """The share of the makers' peak that one token a second uses. Recomputation does not count."""
        peak = self.hardware.peak_flops
        return peak and self.work.row_flops / self.work.length / (peak * self.hardware.devices)

    def __str__(self) -> str:
        features = {
            "bfloat16" if self.bfloat16 else "float32": True,
            "fused attention": self.fused,
            f"FSDP over {self.fsdp}": self.fsdp > 1,
            f"{self.microbatches} microbatches a step": self.microbatches > 1,
            "rematerialised": self.remat,
        }
        return ", ".join(name for name, present in features.items() if present)

    def seconds(self, utilisation: float) -> float | None:
        """Arithmetic (empty rows and recomputation too), moving attention's scores, sending gradients."""
        if not self.peak_flops:
            return None
        work, devices = self.work, self.hardware.devices
        rows = self.microbatches * self.microbatch_rows * (4 / 3 if self.remat else 1)
        flops = rows * work.row_flops + work.optimizer_flops / devices
        scores = 0 if self.fused else rows * work.model.layers * work.attention_maps * work.length**2
        exchanges = 0 if devices == 1 else self.microbatches if self.fsdp > 1 else 1
        # Each of a weight's four bytes is sent twice.
        sent = exchanges * 8 * work.parameters
        return (
            flops / (self.peak_flops * utilisation)
            + scores * _MOVED_BYTES_PER_SCORE / self.hardware.bandwidth
            + sent / LINK_BYTES_PER_SECOND
        )


def choose(work: Work, hardware: Hardware, settings: RunSettings) -> Execution:
    """The fastest way that fits, as far as the settings leave it open. If none does, the smallest."""
    bfloat16 = settings.precision == "bfloat16" or (settings.precision == "auto" and hardware.bfloat16)
    fusable = hardware.platform != "cpu" and hardware.bfloat16 and not work.model.attention_dropout
    execution = Execution(
        work, hardware, bfloat16, fused=fusable and bfloat16 and settings.attention == "auto"
    )
    execution = replace(execution, fsdp=_fsdp(execution, settings.fsdp))

    most = execution.device_rows
    stated = settings.accumulate and min(settings.accumulate, most)
    smallest = replace(execution, microbatches=stated or most)
    execution = replace(
        execution, remat=settings.remat == "on" or (settings.remat == "auto" and not smallest.fits)
    )
    if stated:
        return replace(execution, microbatches=stated)
    modest = most <= _ONE_PASS_ROWS and execution.activation_bytes <= _ONE_PASS_BYTES
    if work.whole_batch and modest and execution.fits:
        return execution
    fewest = next((n for n in _microbatch_counts(most) if _suits(replace(execution, microbatches=n))), most)
    # A few more are better if they divide the rows evenly.
    return replace(
        execution, microbatches=next((n for n in range(fewest, 2 * fewest) if most % n == 0), fewest)
    )


def _fsdp(execution: Execution, stated: int | None) -> int:
    """Whole copies need no gathering, so the state is divided only to leave most of the memory for rows."""
    devices = execution.hardware.devices
    options = [n for n in range(1, devices + 1) if devices % n == 0]
    require(
        stated is None or stated in options,
        f"fsdp {stated} does not divide the {counted(devices, 'device')}.",
    )
    # A matrix is divided only if one of its sides is a multiple.
    useful = [n for n in options if execution.work.model.width % n == 0]
    return stated or next(
        (n for n in useful if execution.state_bytes / n <= execution.hardware.memory / 8), useful[-1]
    )


def _microbatch_counts(rows: int) -> list[int]:
    """Those that give microbatches of different sizes."""
    small = range(1, math.isqrt(rows) + 2)
    return sorted({min(n, rows) for n in small} | {divide_up(rows, n) for n in small})


def _suits(execution: Execution) -> bool:
    lean = execution.hardware.platform != "cpu" or execution.activation_bytes <= max(
        _CPU_MICROBATCH_BYTES, execution.state_bytes
    )
    return execution.fits and lean
