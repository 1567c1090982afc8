"""What a user may say to each command. The command line's flags are derived from these fields."""

import codecs
from dataclasses import dataclass
from typing import Literal

from bertjax.config import (
    MAX_SEQ_LEN,
    MAX_STEP_TOKENS,
    MAX_VOCAB_SIZE,
    MIN_SEQ_LEN,
    Objective,
    OptimizerConfig,
    Precision,
    RowConfig,
    Settings,
    Size,
)
from bertjax.errors import UsageError, require

Pooling = Literal["mean", "cls", "tokens"]


def _require_encoding(name: str) -> None:
    try:
        codecs.encode("", name).decode(name)
    except (LookupError, TypeError, AttributeError):
        raise UsageError(f"unknown encoding {name!r}. Try utf-8, utf-16 or cp1252.") from None


@dataclass(frozen=True)
class PrepareSettings(Settings):
    vocab_size: int | None = None
    """Size of the WordPiece vocabulary to train. Default: up to 30,522, as the text allows."""
    cased: bool = False
    """Keep letter case in a trained vocabulary."""
    encoding: str = "utf-8"
    """The encoding of the source files."""
    format: Literal["auto", "text", "wikiextractor"] = "auto"
    """How to read each file. auto: WikiExtractor if it starts with <doc, otherwise text."""
    documents: Literal["file", "block", "line"] | None = None
    """What a document is in a text file. Default: a block in the original BERT layout, else the file."""

    def _check(self) -> None:
        self._within("vocab_size", 1, MAX_VOCAB_SIZE)
        _require_encoding(self.encoding)


@dataclass(frozen=True)
class PretrainSettings(Settings):
    """What a user may say about a run. `presets` fills in whatever is None."""

    size: Size | None = None
    """The model's shape. Default: tiny, or the shape of --init."""
    recipe: Literal["paper"] = "paper"
    """How to train."""
    activation: str | None = None
    """gelu (default), gelu_tanh, relu, leaky_relu, leaky_relu:SLOPE, tanh, sigmoid or silu."""
    objective: Objective | None = None
    """Masked words with next-sentence pairs (default), masked words alone, or left to right."""
    steps: int = 10_000
    """Length of the run."""
    seq_len: int = 128
    """Tokens in a row."""
    batch_size: int | None = None
    """Packed rows in a step, over all devices. Default: 32 to 256, by the run's length."""
    lr: float | None = None
    """Peak learning rate. Default: by the model's shape and the run's length."""
    seed: int = 0
    """Decides initial weights, data order, masks and dropout."""

    layers: int | None = None
    """Replaces the size's number of layers."""
    width: int | None = None
    """Replaces the size's hidden width."""
    heads: int | None = None
    """Attention heads. Default: width / 64."""
    ffn_width: int | None = None
    """Feed-forward width. Default: 4 x width."""
    dropout: float | None = None
    """Default: 0.1, or that of --init."""
    attention_dropout: float | None = None
    """Dropout on attention probabilities. Default: as --dropout."""

    mask_rate: float = RowConfig.mask_rate
    """Share of each sequence's tokens that are predicted."""
    mask_mix: tuple[float, float, float] = RowConfig.mask_mix
    """Shares of those that become [MASK], stay the same, and become a random token."""
    whole_word: bool = False
    """Mask all the pieces of a word together."""

    warmup_steps: int | None = None
    """Default: a tenth of the run, at most 10,000."""
    weight_decay: float = OptimizerConfig.weight_decay
    """Decoupled decay (AdamW), on all but biases and LayerNorm."""
    l2: float = OptimizerConfig.l2
    """Coupled L2 penalty on the same weights: l2 x weight is added to the gradient."""
    clip_norm: float = OptimizerConfig.clip_norm
    """Limit on the gradient's global norm. 0 turns clipping off."""

    precision: Precision = "auto"
    """Type of the matrix products. auto: bfloat16 where the hardware has it."""
    accumulate: int | None = None
    """Passes in which a step's rows go through the devices. Default: as many as memory needs."""
    save_every: int | None = None
    """Steps between checkpoints. Default: a tenth of the run, between 100 and 1,000."""
    eval_every: int | None = None
    """Steps between held-out scores. Default: a tenth of the run, between 500 and 10,000."""
    eval_rows: int | None = None
    """Most held-out rows to score. Default: 1,024, and at the end up to a tenth of those trained on."""
    log_every: int | None = None
    """Steps between lines of metrics. Default: a hundredth of the run, between 10 and 100."""

    def _check(self) -> None:
        self._within(
            "steps accumulate save_every eval_every eval_rows log_every layers width heads ffn_width", 1
        )
        self._within("seq_len", MIN_SEQ_LEN, MAX_SEQ_LEN)
        self._within("batch_size", 1, MAX_STEP_TOKENS // self.seq_len)


@dataclass(frozen=True)
class TextSettings(Settings):
    """How to find the texts in a file."""

    text_column: str | None = None
    """The column of the text, or of a pair's first or the question. Default: one with an obvious name."""
    header: tuple[str, ...] = ()
    """Names for the columns of a CSV or TSV file that has none."""
    encoding: str = "utf-8"
    """The encoding of the files."""

    def _check(self) -> None:
        _require_encoding(self.encoding)


@dataclass(frozen=True)
class TableSettings(TextSettings):
    """How to find a task's examples in a file."""

    pair_column: str | None = None
    """The column of a pair's second text, or of the passage."""
    label_column: str | None = None
    """The column of the label, value, answers, tags or entities."""
    choice_columns: tuple[str, ...] = ()
    """The columns of the choices, in order."""


@dataclass(frozen=True)
class FinetuneSettings(TableSettings):
    epochs: int = 3
    """Passes over the training data. The one that scores best on the dev data is kept."""
    lr: float | None = None
    """Peak learning rate. Default: by the model's width, from 3e-4 for tiny to 2e-5 for large."""
    batch_size: int = 32
    """Examples in a step, over all devices. Each window of a long text counts as one."""
    max_len: int | None = None
    """Tokens in an example or a window. Default: 128, or 384 for squad."""
    stride: int | None = None
    """Tokens from one window's start to the next's. Default: half a window, at most 128."""
    seed: int = 0
    """Decides the head's initial weights, data order and dropout."""

    bilstm: bool = False
    """Put a two-layer BiLSTM between the encoder and the head."""
    features: tuple[int, ...] = ()
    """Freeze the encoder, and train the head on these layers. -1 is the last, and 0 the embeddings."""
    dropout: float = 0.1
    """In the encoder and before the head."""
    warmup_steps: int | None = None
    """Default: a tenth of the run."""
    weight_decay: float = OptimizerConfig.weight_decay
    """Decoupled decay (AdamW), on all but biases and LayerNorm."""

    precision: Precision = "auto"
    """Type of the matrix products in training. auto: bfloat16 where the hardware has it."""
    accumulate: int | None = None
    """Passes in which a step's rows go through the devices. Default: as many as memory needs."""
    save_every: int = 1000
    """Steps between checkpoints, beside the one after each epoch."""
    log_every: int | None = None
    """Steps between lines of metrics. Default: a hundredth of the run, between 10 and 100."""

    def _check(self) -> None:
        super()._check()
        self._within("stride accumulate save_every log_every", 1)
        self._within("epochs", 1, 10_000)
        self._within("batch_size", 1, 2**16)
        self._within("max_len", MIN_SEQ_LEN, MAX_SEQ_LEN)
        self._within("seed", 0, 2**32 - 1)


@dataclass(frozen=True)
class InferenceSettings(TextSettings):
    max_len: int | None = None
    """Tokens in a text or a window. Default: as in fine-tuning, or all that the model takes."""
    batch_size: int | None = None
    """Packed rows at a time, which changes only speed and memory. Default: by the device."""
    precision: Precision = "float32"
    """Type of the matrix products. bfloat16 is faster, and right to about two digits."""

    def _check(self) -> None:
        super()._check()
        self._within("batch_size", 1, 2**16)
        self._within("max_len", MIN_SEQ_LEN, MAX_SEQ_LEN)


@dataclass(frozen=True)
class EvaluateSettings(InferenceSettings, TableSettings):
    seq_len: int | None = None
    """For a pretrained model: tokens in a row. Default: that of its run, or 128."""
    eval_rows: int | None = None
    """For a pretrained model: score only this many rows, a fixed sample. Default: all."""

    def _check(self) -> None:
        super()._check()
        self._within("eval_rows", 1)
        self._within("seq_len", MIN_SEQ_LEN, MAX_SEQ_LEN)


@dataclass(frozen=True)
class PredictSettings(InferenceSettings, TableSettings):
    all_scores: bool = False
    """Also give the score of every class or choice."""
    abstain: bool = False
    """Let a Hugging Face model that was trained on SQuAD 2.0 say that there is no answer."""


@dataclass(frozen=True)
class EmbedSettings(InferenceSettings):
    pooling: Pooling = "mean"
    """A text's vector is the mean of its tokens' or that of [CLS], or each token keeps its own."""
    layers: tuple[int, ...] = (-1,)
    """Layers whose outputs are set side by side. -1 is the last, and 0 the embeddings."""
    normalize: bool = False
    """Scale each vector to length 1."""

    def _check(self) -> None:
        super()._check()
        require(self.layers, "layers must name at least one layer.")
