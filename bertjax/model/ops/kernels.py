"""Fused attention, which never holds a row's scores in memory. No kernel has dropout."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bertjax.model.layers import all_positions, visibility

Heads = Float[Array, "rows length heads depth"]
Kernel = Callable[..., Heads]
"""From queries, keys, values, sequence ids and whether it is causal. A local layer also gives its `reach`."""


def _lengthened(arrays: tuple[Array, ...], multiple: int) -> list[Array]:
    """With more columns, which form a sequence of their own. The last array is the sequence ids."""
    return [
        jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)], constant_values=fill)
        for x, fill in zip(arrays, (0, 0, 0, -1), strict=True)
    ]


def splash(
    query: Heads,
    key: Heads,
    value: Heads,
    sequence_ids: Array,
    causal: bool,
    interpret: bool = False,
    reach: int | None = None,
) -> Heads:
    """For TPUs. With `interpret` it runs anywhere, slowly."""
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    *inputs, ids = _lengthened((query * query.shape[-1] ** -0.5, key, value, sequence_ids), 128)
    length = ids.shape[1]
    block = next(size for size in (512, 384, 256, 128) if length % size == 0)
    mask: pallas.Mask = (pallas.CausalMask if causal else pallas.FullMask)((length, length))
    if reach:
        mask = pallas.LocalMask((length, length), (reach, 0 if causal else reach), offset=0)
    kernel = pallas.make_splash_mha_single_device(
        pallas.MultiHeadMask([mask] * query.shape[2]),
        block_sizes=pallas.BlockSizes(
            block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
        ),
        interpret=interpret,
    )
    output = jax.vmap(kernel)(*(array.swapaxes(1, 2) for array in inputs), pallas.SegmentIds(ids, ids))
    return output.swapaxes(1, 2)[:, : query.shape[1]]


def cudnn(
    query: Heads,
    key: Heads,
    value: Heads,
    sequence_ids: Array,
    causal: bool,
    interpret: bool = False,
    reach: int | None = None,
) -> Heads:
    """For NVIDIA GPUs from Ampere on. With `interpret`, XLA stands in for the library."""
    q, k, v, ids = _lengthened((query, key, value, sequence_ids), 8)
    mask = visibility(ids, all_positions(ids), causal, reach)[:, None]
    output = jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="xla" if interpret else "cudnn")
    return output[:, : query.shape[1]]


KERNELS: dict[str, Kernel] = {"tpu": splash, "gpu": cudnn}
