"""Multi-head self-attention within the sequences of packed rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from bertjax.config.schema import ModelConfig
from bertjax.model.dropout import Noise, dropout
from bertjax.model.layers import Dense, all_positions, visibility
from bertjax.model.local_attention import Blocks
from bertjax.model.ops.kernels import Heads, Kernel
from bertjax.model.ops.matmul import matmul

_MOST_SCORES = 2048**2
"""Of one head on one row, at a time."""
_PART_QUERIES = 256


def attend(
    query: Float[Array, "rows queries heads depth"],
    key: Float[Array, "rows length heads depth"],
    value: Float[Array, "rows length heads depth"],
    sequence_ids: Int[Array, "rows length"],
    positions: Int[Array, "rows queries"] | None = None,
    *,
    causal: bool,
    dtype: DTypeLike,
    kernel: Kernel | None = None,
    rate: float = 0,
    noise: Noise | None = None,
    reach: int | None = None,
) -> Float[Array, "rows queries heads depth"]:
    """The queries are those at `positions`, or all. Each sees no further than `reach` to either side.

    `kernel` is used wherever it gives the same result.
    """
    rows, length, *head_shape = key.shape
    kernel = kernel if positions is None and (noise is None or rate == 0) else None
    options: dict[str, Any] = {"causal": causal, "dtype": dtype, "rate": rate, "reach": reach}
    if reach and positions is None and length > (blocks := Blocks.of(reach, fused=bool(kernel))).span:
        query, key, value = map(blocks.with_margins, (query, key, value))
        ids, noise = blocks.with_margins(sequence_ids, fill=-1), blocks.noise(noise, sequence_ids)
        if kernel:
            output = blocks.middle(attend(query, key, value, ids, kernel=kernel, **options))
        else:
            output = _plain(
                blocks.middle(query), blocks.middle(all_positions(ids)), key, value, ids, noise, **options
            )
        return output.reshape(rows, -1, *head_shape)[:, :length]
    if kernel:
        kernel = partial(kernel, reach=reach) if reach else kernel
        return kernel(*(array.astype(dtype) for array in (query, key, value)), sequence_ids, causal).astype(
            query.dtype
        )
    positions = all_positions(sequence_ids) if positions is None else positions

    def plain(query: Array, positions: Array) -> Array:
        return _plain(query, positions, key, value, sequence_ids, noise, **options)

    if positions.shape[1] * length > _MOST_SCORES:
        return _by_parts(plain, query, positions)
    return plain(query, positions)


def _by_parts(plain: Callable[[Array, Array], Array], query: Array, positions: Array) -> Array:
    """Some queries at a time, so that neither pass holds all of a long row's scores."""

    def parts(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % _PART_QUERIES), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(len(x), -1, _PART_QUERIES, *x.shape[2:]).swapaxes(0, 1)

    outputs = jax.lax.map(jax.checkpoint(lambda part: plain(*part)), (parts(query), parts(positions)))
    return outputs.swapaxes(0, 1).reshape(len(query), -1, *query.shape[2:])[:, : query.shape[1]]


def _plain(
    query: Array,
    positions: Array,
    key: Array,
    value: Array,
    sequence_ids: Array,
    noise: Noise | None,
    *,
    causal: bool,
    dtype: DTypeLike,
    rate: float,
    reach: int | None,
) -> Array:
    hidden, heads = query.dtype, query.shape[2]
    query *= query.shape[-1] ** -0.5
    scores = matmul(query.swapaxes(1, 2), key.swapaxes(1, 2), dtype, flip_b=True).astype(jnp.float32)
    weights = jax.nn.softmax(
        jnp.where(visibility(sequence_ids, positions, causal, reach)[:, None], scores, -jnp.inf)
    )
    weights = dropout(weights, rate, noise, positions[:, None, :] * heads + jnp.arange(heads)[:, None])
    return matmul(weights.astype(hidden), value.swapaxes(1, 2), dtype).swapaxes(1, 2)


class Attention(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        dtype: DTypeLike,
        kernel: Kernel | None,
        rngs: nnx.Rngs,
        bias: bool = True,
        reach: int | None = None,
    ) -> None:
        self.query = Dense(config.width, config.width, dtype, rngs, bias=bias)
        self.key = Dense(config.width, config.width, dtype, rngs, bias=bias)
        self.value = Dense(config.width, config.width, dtype, rngs, bias=bias)
        self.out = Dense(config.width, config.width, dtype, rngs, bias=bias)
        self.config = config
        self.dtype = dtype
        self.kernel = kernel
        self.reach = reach

    def placed(self, x: Heads, positions: Int[Array, "rows queries"] | None, length: int) -> Heads:
        """Queries or keys, for a family that marks their positions here and not in the embeddings."""
        return x

    def __call__(
        self,
        x: Float[Array, "rows queries width"],
        context: Float[Array, "rows length width"],
        positions: Int[Array, "rows queries"] | None,
        sequence_ids: Int[Array, "rows length"],
        noise: Noise | None,
    ) -> Float[Array, "rows queries width"]:
        """`x` is `context` at `positions`, or all of it."""
        config = self.config
        projected = self.query(x), self.key(context), self.value(context)
        query, key, value = (
            projection.reshape(*projection.shape[:2], config.heads, -1) for projection in projected
        )
        attended = attend(
            self.placed(query, positions, context.shape[1]),
            self.placed(key, None, context.shape[1]),
            value,
            sequence_ids,
            positions,
            causal=config.causal,
            dtype=self.dtype,
            kernel=self.kernel,
            rate=config.attention_dropout,
            noise=noise,
            reach=self.reach,
        )
        return self.out(attended.reshape(x.shape))
