"""Parameters, arithmetic, memory and time, from a model's shape alone, and the way to divide a step."""

import math
import os
from dataclasses import dataclass, replace

from bertjax.config import ModelConfig
from bertjax.errors import require
from bertjax.hardware import Hardware
from bertjax.settings import RunSettings

USABLE = 0.85
"""The share of a device's memory that an estimate may take."""
LINK_BYTES_PER_SECOND = 100e9
_CPU_CORE_FLOPS = 200e9
"""A guess at one core's peak in bfloat16, for want of a maker's figure."""
_CPU_PASS_BYTES = 2**29
"""On a CPU, a pass that is larger than this and than the weights only costs memory."""
_UNROLLED_LAYERS = 12


def _layer_parameters(model: ModelConfig) -> int:
    width = model.width
    return 4 * width * (width + 1) + 2 * width * model.ffn_width + model.ffn_width + 5 * width


def encoder_parameters(model: ModelConfig) -> int:
    width = model.width
    embeddings = (model.vocab_size + model.max_positions + model.type_vocab_size + 2) * width
    return embeddings + model.layers * _layer_parameters(model) + model.pooler * width * (width + 1)


def pretraining_parameters(model: ModelConfig) -> int:
    """With the masked-word head and, if it has a pooler, the next-sentence head."""
    words = model.width * (model.width + 3) + model.vocab_size
    return encoder_parameters(model) + words + model.pooler * 2 * (model.width + 1)


def training_flops(model: ModelConfig, length: int, predicted: int, last_layer: int, logits: int = 0) -> int:
    """Matrix-product FLOPs to train on one row, with the last layer at `last_layer` columns only."""

    def layer(queries: int) -> int:
        keys_and_values = 2 * length * model.width
        return model.width * (keys_and_values + 2 * queries * (model.width + model.ffn_width + length))

    head = predicted * model.width * (model.width + (logits or model.vocab_size))
    # Two FLOPs a multiply-add, and the backward pass costs twice the forward.
    return 6 * ((model.layers - 1) * layer(length) + layer(last_layer) + head)


@dataclass(frozen=True)
class Work:
    """One training step."""

    model: ModelConfig
    rows: int
    length: int
    predicted: int
    """Columns of a row with vocabulary logits."""
    read: int
    """Columns of a row that the heads read."""
    candidates: int = 0
    """Logits at each predicted column, if not the whole vocabulary's."""

    @property
    def row_flops(self) -> int:
        return training_flops(self.model, self.length, self.predicted, self.read, self.candidates)


@dataclass(frozen=True)
class Execution:
    """One way to do that work."""

    work: Work
    hardware: Hardware
    bfloat16: bool
    fused: bool
    fsdp: int = 1
    passes: int = 1
    remat: bool = False

    @property
    def scan(self) -> bool:
        """A loop compiles far sooner than its layers written out, and runs a little slower.

        It also keeps XLA from recomputing all layers at once, which would save no memory.
        """
        return self.remat or self.work.model.layers > _UNROLLED_LAYERS

    @property
    def device_rows(self) -> int:
        return -(-self.work.rows // self.hardware.devices)

    @property
    def pass_rows(self) -> int:
        return -(-self.device_rows // self.passes)

    @property
    def state_bytes(self) -> int:
        """Weights and Adam's two moments, on each device."""
        return 12 * encoder_parameters(self.work.model) // self.fsdp

    @property
    def activation_bytes(self) -> float:
        """Of one pass. The factors here and in `bytes_per_device` are fitted to what XLA reports on a CPU."""
        model, length = self.work.model, self.work.length
        per_unit, per_score = (22, 8) if self.scan else (13.5, 6) if self.bfloat16 else (18.5, 7.3)
        vectors = per_unit * (model.width + model.ffn_width)
        scores = 2 * length if self.fused else per_score * model.heads * length
        if self.remat:
            per_token = 4 * model.width * model.layers + vectors + 0.45 * scores
        else:
            per_token = model.layers * (vectors + scores)
        logits = self.work.predicted * (self.work.candidates or model.vocab_size)
        return self.pass_rows * (length * per_token + 6.2 * logits)

    @property
    def bytes_per_device(self) -> int:
        model, divided, summed = self.work.model, self.fsdp > 1, self.passes > 1
        weights, layers = encoder_parameters(model), model.layers * _layer_parameters(model)
        tables = weights - layers
        gradients = 4 * (tables + layers / (self.fsdp if self.scan else 1))
        # Rounded or gathered, and kept for the backward pass.
        copies = 3.2 * weights * ((self.bfloat16 or divided) and not self.remat)
        stacked_and_summed = (6.8 * layers * self.scan + 4 * weights * summed) / self.fsdp
        gathered_tables = tables * divided * (9.7 if summed else 3.8)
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
            f"{self.passes} passes a step": self.passes > 1,
            "rematerialised": self.remat,
        }
        return ", ".join(name for name, present in features.items() if present)

    def seconds(self, utilisation: float) -> float | None:
        """Its arithmetic, empty rows and recomputation included, and then its exchange of gradients."""
        if not self.peak_flops:
            return None
        flops = self.passes * self.pass_rows * self.work.row_flops * (4 / 3 if self.remat else 1)
        exchanges = 0 if self.hardware.devices == 1 else self.passes if self.fsdp > 1 else 1
        # Each of a weight's four bytes is sent twice.
        sent = exchanges * 8 * encoder_parameters(self.work.model)
        return flops / (self.peak_flops * utilisation) + sent / LINK_BYTES_PER_SECOND


def choose(work: Work, hardware: Hardware, settings: RunSettings) -> Execution:
    """The fastest way that fits, as far as the settings leave it open. If none does, the smallest."""
    bfloat16 = settings.precision == "bfloat16" or (settings.precision == "auto" and hardware.bfloat16)
    fusable = hardware.platform != "cpu" and hardware.bfloat16 and not work.model.attention_dropout
    way = Execution(work, hardware, bfloat16, fused=fusable and bfloat16 and settings.attention == "auto")
    way = replace(way, fsdp=_fsdp(way, settings.fsdp))

    most = way.device_rows
    stated = settings.accumulate and min(settings.accumulate, most)
    smallest = replace(way, passes=stated or most)
    way = replace(way, remat=settings.remat == "on" or (settings.remat == "auto" and not smallest.fits))
    if stated:
        return replace(way, passes=stated)
    fewest = next((n for n in _pass_counts(most) if _suits(replace(way, passes=n))), most)
    # A few more are better if they divide the rows evenly.
    return replace(way, passes=next((n for n in range(fewest, 2 * fewest) if most % n == 0), fewest))


def _fsdp(way: Execution, stated: int | None) -> int:
    """Whole copies need no gathering, so the state is divided only to leave most of the memory for rows."""
    devices = way.hardware.devices
    options = [n for n in range(1, devices + 1) if devices % n == 0]
    require(
        stated is None or stated in options,
        f"fsdp {stated} does not divide the {devices} device{'s' * (devices > 1)}.",
    )
    # A matrix is divided only if one of its sides is a multiple.
    useful = [n for n in options if way.work.model.width % n == 0]
    return stated or next((n for n in useful if way.state_bytes / n <= way.hardware.memory / 8), useful[-1])


def _pass_counts(rows: int) -> list[int]:
    """Those that give passes of different sizes."""
    small = range(1, math.isqrt(rows) + 2)
    return sorted({min(n, rows) for n in small} | {-(-rows // n) for n in small})


def _suits(way: Execution) -> bool:
    lean = way.hardware.platform != "cpu" or way.activation_bytes <= max(_CPU_PASS_BYTES, way.state_bytes)
    return way.fits and lean
