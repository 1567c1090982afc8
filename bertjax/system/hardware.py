"""Accelerators by name, with their makers' figures."""

import math
import re
from dataclasses import dataclass, replace

from bertjax.errors import UsageError, require

MAX_DEVICES = 2**16


@dataclass(frozen=True)
class Hardware:
    """Some equal devices. The figures are for one of them."""

    name: str
    platform: str
    memory: int
    """Bytes that JAX may use."""
    peak_flops: float | None
    """Of dense matrix products, in bfloat16 if it has that."""
    bfloat16: bool = True
    devices: int = 1
    bandwidth: float = math.inf
    """Bytes a second of its memory, if that is known."""

    def __str__(self) -> str:
        return f"{self.devices} x {self.name}"


def _tpu(name: str, gibibytes: int, teraflops: float, terabytes: float) -> Hardware:
    return Hardware(f"TPU {name}", "tpu", gibibytes * 2**30, teraflops * 1e12, bandwidth=terabytes * 1e12)


def _gpu(name: str, gibibytes: float, teraflops: float, terabytes: float, bfloat16: bool = True) -> Hardware:
    # JAX takes three quarters of a GPU's memory unless told otherwise.
    memory = int(0.75 * gibibytes * 2**30)
    return Hardware(name, "gpu", memory, teraflops * 1e12, bfloat16, bandwidth=terabytes * 1e12)


_CHIPS = {  # A pattern for JAX's `device_kind`, and the device.
    "v3": (r"TPU v3", _tpu("v3 core", 16, 61.5, 0.45)),
    "v4": (r"TPU v4$", _tpu("v4", 32, 275, 1.2)),
    "v5e": (r"TPU v5(e| lite)", _tpu("v5e", 16, 197, 0.82)),
    "v5p": (r"TPU v5p?$", _tpu("v5p", 95, 459, 2.76)),
    "v6e": (r"TPU v6(e| lite)", _tpu("v6e", 32, 920, 1.64)),
    "t4": (r"\bT4\b", _gpu("T4", 15, 8.1, 0.32, bfloat16=False)),
    "l4": (r"\bL4\b", _gpu("L4", 22.5, 121, 0.3)),
    "a100": (r"A100.*40GB", _gpu("A100 40GB", 40, 312, 1.55)),
    "a100-80gb": (r"A100.*80GB", _gpu("A100 80GB", 80, 312, 2.04)),
    "h100": (r"H100 80GB", _gpu("H100 SXM", 79.6, 989, 3.35)),
    "h200": (r"H200$", _gpu("H200 SXM", 140, 989, 4.8)),
}
_ALIASES = {"v5litepod": "v5e", "a100-40gb": "a100", "h100-80gb": "h100"}
_NAMED_BY_CORES = ("v4", "v5p")
"""Two cores make one chip of these, which JAX treats as one device."""


def named(name: str) -> Hardware:
    """From Google's name for a slice (v5e-16, v4-32), or a GPU's with their number (h100, h100-8, 8xh100)."""
    match = re.fullmatch(r"(?:(\d{1,9})x)?(?:tpu-?)?(.+?)(?:[-x:](\d{1,9}))?", name.strip().lower())
    before, chip, after = match.groups() if match else (None, "", None)
    chip = _ALIASES.get(chip, chip)
    if chip not in _CHIPS or (before and after):
        raise UsageError(
            f"unknown accelerator {name!r}. Give one of {', '.join(_CHIPS)}, with a size as in v5e-16."
        )
    hardware, count = _CHIPS[chip][1], int(before or after or 1)
    if after and chip in _NAMED_BY_CORES:
        require(count % 8 == 0, f"there is no {name}: its size counts cores, and is a multiple of 8.")
        count //= 2
    require(
        hardware.platform == "tpu" or count not in (40, 80) or before,
        f"{name} could give the memory or the number. Write {chip}, a100-80gb or {count}x{chip}.",
    )
    require(1 <= count <= MAX_DEVICES, f"{name} must have between 1 and {MAX_DEVICES:,} devices.")
    return replace(hardware, devices=count)


def with_makers_figures(device: Hardware) -> Hardware:
    """For one that has the name of JAX's `device_kind`."""
    chip = next((chip for kind, chip in _CHIPS.values() if re.search(kind, device.name)), device)
    return replace(device, peak_flops=chip.peak_flops, bandwidth=chip.bandwidth)
