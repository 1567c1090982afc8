"""The machine at hand: its devices, their memory and precision, and the compilation cache."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bertjax.config import Precision
from bertjax.files import cache_folder


def describe_devices() -> str:
    first = jax.devices()[0]
    return f"{jax.device_count()} x {'CPU' if first.platform == 'cpu' else first.device_kind}"


def matmul_type(precision: Precision) -> DTypeLike:
    fast = precision == "bfloat16" or (precision == "auto" and _has_bfloat16())
    return jnp.bfloat16 if fast else jnp.float32


def _has_bfloat16() -> bool:
    device = jax.devices()[0]
    if device.platform == "cpu":
        features = Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    # NVIDIA GPUs before Ampere, such as Colab's T4, only emulate it.
    return not str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))


def device_memory() -> int:
    """Bytes on each device."""
    stats = jax.devices()[0].memory_stats() or {}
    return (
        stats.get("bytes_limit")
        or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.device_count()
    )


def cache_compilations() -> None:
    """Keep compiled steps on disk, unless the user has chosen a place already."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache_folder() / "xla"))
