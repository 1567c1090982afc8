"""The machine at hand: its devices, their memory and precision, and the compilation cache."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bertjax.config.schema import Precision
from bertjax.system.files import cache_folder
from bertjax.system.hardware import Hardware, with_makers_figures

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_reusing = threading.Lock()
"""Held by the outermost `reusing_memory`, since scoring runs within training."""


def hardware() -> Hardware:
    """The devices of all hosts, judging by this one's first."""
    device = jax.local_devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit") or (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()
    )
    name = "CPU" if device.platform == "cpu" else device.device_kind
    return with_makers_figures(
        Hardware(name, device.platform, memory, None, _has_bfloat16(), jax.device_count())
    )


def bytes_needed(compiled: jax.stages.Compiled) -> int:
    """On each device, as XLA reports it."""
    sizes: Any = compiled.memory_analysis()
    if sizes is None:
        return 0
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes


def matmul_type(precision: Precision) -> DTypeLike:
    fast = precision == "bfloat16" or (precision == "auto" and _has_bfloat16())
    return jnp.bfloat16 if fast else jnp.float32


def _has_bfloat16() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        features = Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    # NVIDIA GPUs before Ampere, such as Colab's T4, only emulate it.
    return not str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))


def set_up() -> None:
    """Call before JAX does any work. It leaves alone a compilation cache that the user has chosen."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache_folder() / "xla"))
    # A CPU has no second processor to keep busy, and `reusing_memory` works only on the main thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextmanager
def reusing_memory(many_passes: bool = False) -> Iterator[None]:
    """On a CPU, has glibc keep each step's scratch memory for the next.

    By default it hands so large a block back to the kernel, and a small model then spends a third of
    each step on page faults. In a step of `many_passes` it does not reuse XLA's aligned blocks, and the
    heap would grow with each pass. So there it hands back all large ones.
    """
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc" or not _reusing.acquire(False):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallopt(*(_M_MMAP_THRESHOLD, 2**20) if many_passes else (_M_MMAP_MAX, 0))
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # glibc's default, and the most that it would have chosen by itself.
        libc.mallopt(_M_MMAP_MAX, 65_536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)
        _reusing.release()
