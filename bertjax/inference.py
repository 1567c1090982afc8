"""Running a network over any number of examples, a chunk at a time, in their order."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import jax
import numpy as np

from bertjax.batch import Batch, Inputs
from bertjax.config.schema import ModelConfig, Precision
from bertjax.data.finetuning.batching import fill_batches
from bertjax.data.finetuning.examples import Example, chunks
from bertjax.data.finetuning.units import Unit, collect, lay_out
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.model.kernel_trials import kernel_fault
from bertjax.model.network import Network, with_precision
from bertjax.model.ops.kernels import KERNELS, Kernel
from bertjax.rounding import next_power
from bertjax.system import runtime
from bertjax.tasks.base import Encoded, LabelledTask, Prediction, TextTask
from bertjax.tokenization.coverage import MOST_LOST, sample_of, unknown_in
from bertjax.training.loop import prefetched
from bertjax.training.sharding import Layout
from bertjax.weights import LiveWeights, Weights, with_weights

_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 16_384
"""In a batch, on each device. A CPU is fastest while a batch's arrays stay in its cache."""
_ENOUGH_TO_JUDGE = 20


def encode(
    task: TextTask, model: ModelConfig, examples: Sequence[Example], training: bool = False
) -> list[Encoded]:
    """`task.encode`, and a check that the model can read the result."""
    limit = model.max_positions
    require(
        task.config.max_len <= limit,
        f"max_len {task.config.max_len} is more than the model's {limit} positions.",
    )
    encoded = list(task.encode(examples, training))
    require(
        model.type_vocab_size > 1 or not any(encoding.units[0].parts[1] for encoding in encoded),
        "this model has one segment type, so it cannot read pairs.",
    )
    return encoded


def report_cuts(cut: int, count: int, task: TextTask) -> None:
    if cut:
        what = "questions" if task.head == "span" else "examples"
        log.warning(f"{cut:,} of {count:,} {what} were cut to fit --max-len {task.config.max_len}.")


def _warn_if_unknown(examples: list[Example], task: TextTask) -> None:
    """A few texts may well be all emoji. Many that are mostly unknown are in another script."""
    if len(examples) >= _ENOUGH_TO_JUDGE:
        sample = sample_of([text for example in examples for text in example.texts], _ENOUGH_TO_JUDGE)
        if (share := max(unknown_in(sample, task.tokenizer))) >= MOST_LOST:
            log.warning(f"about {share:.0%} of this text is unknown to the model ([UNK]).")


def _sound_kernel(model: ModelConfig, length: int) -> Kernel | None:
    kernel = KERNELS.get(jax.default_backend())
    return kernel if kernel and not kernel_fault(kernel, model, length) else None


class Predictor:
    """It keeps what it has compiled. It uses the network's weights as they are at each call, or others."""

    def __init__(self, network: Network, task: TextTask, precision: Precision, rows: int | None) -> None:
        dtype = runtime.matmul_type(precision)
        kernel = _sound_kernel(network.encoder.config, task.config.max_len) if dtype != np.float32 else None
        self._network = with_precision(network, dtype, kernel)
        self._weights = LiveWeights(network)
        self._layout, self._rows, self.task = Layout.of_this_host(), rows, task
        per_device = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
        self._tokens = per_device * self._layout.mesh.size
        forward = partial(_forward, self._network, task)
        # Each device on its own rows, since XLA cannot divide a kernel's work.
        self._forward = jax.jit(
            partial(self._layout.map_rows, forward) if self._layout.mesh.size > 1 else forward
        )

    def predict(self, examples: Iterable[Example], weights: Weights | None = None) -> Iterator[Prediction]:
        weights = weights or self._weights()
        if self._layout.mesh.size > 1:
            weights = self._layout.place(weights)
        count = cut = 0

        def prepare(chunk: list[Example]) -> tuple[list[Example], list[Encoded]]:
            return chunk, encode(self.task, self._network.encoder.config, chunk)

        for chunk, encoded in prefetched(prepare, chunks(examples, self.task.chunk_characters)):
            outputs = iter(self._run(weights, [unit for encoding in encoded for unit in encoding.units]))
            if not count:
                _warn_if_unknown(chunk, self.task)
            for example, encoding in zip(chunk, encoded, strict=True):
                count, cut = count + 1, cut + encoding.cut
                yield self.task.decode(example, encoding, [next(outputs) for _ in encoding.units])
        report_cuts(cut, count, self.task)

    def score(self, examples: list[Example], weights: Weights | None = None) -> dict[str, float]:
        assert isinstance(self.task, LabelledTask)
        predictions = list(self.predict(self.task.to_predict(examples), weights))
        scores, names = self.task.score(examples, predictions), self.task.metrics_for(examples)
        first = self.task.ranked_by
        return {name: scores[name] for name in sorted(names, key=lambda name: name != first)}

    def _run(self, weights: Weights, units: list[Unit]) -> list[np.ndarray]:
        running = []
        found: dict[int, np.ndarray] = {}
        placements = list(fill_batches(units, self._tokens, self._rows, self.task.every_token))
        with runtime.reusing_memory() if len(placements) > 1 else nullcontext():
            for placement in placements:
                inputs, targets = lay_out(units, placement)
                batch = Batch(inputs, {self.task.head: targets})
                if self._layout.mesh.size > 1:
                    batch = self._layout.shard(placement.shape.rows, batch.only)
                running.append((placement, self._forward(weights, batch)))
        for placement, outputs in running:
            found |= collect(units, placement, np.asarray(outputs))
        if not all(np.isfinite(outputs).all() for _, outputs in running):
            raise UsageError("the model's outputs are not finite: its weights are damaged.")
        return [found[number] for number in range(len(units))]


class Filler:
    """The same for the masked words of one sequence."""

    def __init__(self, network: Network) -> None:
        self._weights, self._config = LiveWeights(network), network.encoder.config
        self._forward = jax.jit(partial(_word_probabilities, with_precision(network, np.float32)))

    def probabilities(self, ids: list[int], masks: list[int]) -> np.ndarray:
        """[masks, vocabulary]. Both lengths are rounded up, so that few shapes are ever compiled."""
        length = min(max(32, next_power(len(ids), base=2)), self._config.max_positions)
        inputs = Inputs.padded(np.resize(ids, (1, length)), mask=np.arange(length) < len(ids))
        slots = next(size for size in (1, 8, 64, length) if size >= len(masks))
        # A left-to-right model predicts a token from the position before it.
        positions = np.resize(masks, (1, slots)) - self._config.causal
        return np.asarray(self._forward(self._weights(), inputs, positions))[0, : len(masks)]


def _word_probabilities(
    network: Network, weights: Weights, inputs: Inputs, positions: jax.Array
) -> jax.Array:
    return jax.nn.softmax(with_weights(network, weights)(inputs, {"mlm": positions})["mlm"])


def _forward(network: Network, task: TextTask, weights: Weights, batch: Batch) -> jax.Array:
    positions = jax.numpy.asarray(batch.targets[task.head].positions)
    return task.forward(with_weights(network, weights), batch.inputs, positions)
