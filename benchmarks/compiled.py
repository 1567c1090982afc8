"""A pretraining step as XLA optimises it for an H100, with each kernel's modelled time. It needs no GPU.

pip install '.[cuda13]'
python benchmarks/compiled.py --size base --batch-size 256 --hlo step.txt
"""

import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
from abstract import AbstractStep
from hlo import kernels_of
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AxisType, Mesh

from bertjax.cli.flags import parse
from bertjax.config.keywords import Stated
from bertjax.config.settings import PretrainSettings
from bertjax.system import hardware, runtime
from bertjax.training.sharding import AXES, Layout

H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
# Nothing can be timed, so every product goes to cuBLAS.
OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_mock_custom_calls": True,
}
UNPLANNED = "unplanned"
"""cuDNN needs a driver to plan its attention. Under this prefix, XLA leaves that call as it is."""


def compiled_for_h100(step):
    devices = get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    layout = Layout(Mesh(np.array(devices)[:, None], AXES, axis_types=(AxisType.Auto,) * 2))
    name_of = cudnn.get_custom_call_name
    with (
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch.object(
            cudnn, "get_custom_call_name", lambda *args, **named: UNPLANNED + name_of(*args, **named)
        ),
    ):
        return step.trace(layout)[0].lower().compile(OPTIONS)


def print_kernels(kernels, count):
    alike = defaultdict(list)
    for kernel in kernels:
        largest = [array for array in kernel.operands if 50 * array.bytes > kernel.bytes]
        shapes = f"{' '.join(map(str, largest[:6]))} -> {' '.join(map(str, kernel.results[:4]))}"
        alike[f"{kernel.kind} {kernel.source}: {shapes}"].append(kernel)
    print(f"{'ms':>6} {'GB':>6} {'times':>5}")
    for name in sorted(alike, key=lambda name: -milliseconds(alike[name]))[:count]:
        print(f"{milliseconds(alike[name]):6.2f} {gigabytes(alike[name]):6.2f} {len(alike[name]):5} {name}")


def milliseconds(kernels):
    return 1e3 * sum(kernel.seconds for kernel in kernels)


def gigabytes(kernels):
    return sum(kernel.bytes for kernel in kernels) / 1e9


def main(*, hlo: Path | None = None, lines: int = 25, stated: Annotated[Stated, PretrainSettings]) -> None:
    """Takes the flags of `bertjax pretrain`.

    Args:
        hlo: A file for the optimised program.
        lines: How many kinds of kernel to list.
    """
    step = AbstractStep(hardware.named("h100"), **stated)
    compiled, execution = compiled_for_h100(step), step.execution
    text = compiled.as_text().replace(UNPLANNED, "")
    if hlo:
        hlo.write_text(text)
    kernels, work = kernels_of(text), execution.work
    print_kernels(kernels, lines)
    for kind in "product", "attention", "other":
        part = [kernel for kernel in kernels if kernel.kind == kind]
        print(f"{kind}: {milliseconds(part):.1f} ms, {gigabytes(part):.1f} GB, {len(part)} kernels")
    share = execution.mfu_per_token * work.rows * work.length / (milliseconds(kernels) / 1e3)
    print(f"{work.rows} x {work.length}, {execution}")
    print(f"Modelled: {milliseconds(kernels):.1f} ms, {share:.1%} of peak")
    needed, planned = runtime.bytes_needed(compiled) / 1e9, execution.bytes_per_device / 1e9
    print(f"Memory: {needed:.2f} GB by the compiler, {planned:.2f} GB by `plan`")


if __name__ == "__main__":
    parse(main, "compiled --size base --batch-size 256", sys.argv[1:]).run()
