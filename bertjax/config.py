"""Settings: frozen, checked once when built. The command line's flags are derived from them."""

import codecs
import difflib
import math
from dataclasses import dataclass, fields
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from bertjax.errors import UsageError, require

Size = Literal["tiny", "mini", "small", "medium", "base", "large"]
Objective = Literal["mlm+nsp", "mlm", "ltr"]
Precision = Literal["auto", "float32", "bfloat16"]

MIN_SEQ_LEN = 8
MAX_SEQ_LEN = 16_384
MAX_STEP_TOKENS = 2**26
MAX_VOCAB_SIZE = 2_000_000


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return value in arguments
    if origin in (Union, UnionType):
        return any(_fits(value, each) for each in arguments)
    if origin is tuple:
        sized = isinstance(value, tuple | list) and len(value) == len(arguments)
        return sized and all(map(_fits, value, arguments))
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, kind)


def _describe(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin is tuple:
        return f"{len(arguments)} numbers"
    if origin is not None:
        return _describe(arguments[0])
    return {int: "a whole number", float: "a finite number", bool: "True or False", str: "a string"}[kind]


@dataclass(frozen=True)
class Settings:
    """Checks each field against its annotation, since Python callers and JSON files pass anything."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if hasattr(value, "tolist"):  # A NumPy number, as from a sweep.
                value = value.tolist()
            if not _fits(value, field.type):
                raise UsageError(f"{field.name} must be {_describe(field.type)}, not {value!r}.")
            object.__setattr__(self, field.name, tuple(value) if isinstance(value, list) else value)
        self._check()

    @classmethod
    def given(cls, values: dict[str, Any]) -> Self:
        """From a caller's keywords, among which a misspelt one gets a useful message."""
        names = [field.name for field in fields(cls)]
        for name in values.keys() - names:
            close = difflib.get_close_matches(name, names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(names)}."
            raise UsageError(f"there is no setting {name}. {hint}")
        return cls(**values)

    def _check(self) -> None:
        """Rules beyond the types."""

    def _within(self, names: str, low: float, high: float = math.inf) -> None:
        bounds = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
        for name in names.split():
            value = getattr(self, name)
            require(value is None or low <= value <= high, f"{name} must be {bounds}, not {value}.")


@dataclass(frozen=True)
class ModelConfig(Settings):
    """An encoder's shape. The defaults are BERT base."""

    vocab_size: int = 30_522
    layers: int = 12
    width: int = 768
    heads: int = 12
    ffn_width: int = 3072
    max_positions: int = 512
    type_vocab_size: int = 2
    activation: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    norm_epsilon: float = 1e-12
    causal: bool = False
    pooler: bool = True

    def _check(self) -> None:
        self._within("vocab_size", 1, MAX_VOCAB_SIZE)
        self._within("layers", 1, 1000)
        self._within("width heads ffn_width max_positions type_vocab_size", 1, 2**17)
        self._within("dropout attention_dropout", 0, 0.99)
        require(self.width % self.heads == 0, f"width {self.width} is not a multiple of heads {self.heads}.")


@dataclass(frozen=True)
class RowConfig(Settings):
    """How a corpus becomes rows and targets. The defaults are the paper's."""

    objective: Objective = "mlm+nsp"
    seq_len: int = 128
    mask_rate: float = 0.15
    mask_mix: tuple[float, float, float] = (0.8, 0.1, 0.1)
    """Shares of the targets that become [MASK], stay the same, and become a random token."""
    whole_word: bool = False
    seed: int = 0

    def _check(self) -> None:
        self._within("seq_len", MIN_SEQ_LEN, MAX_SEQ_LEN)
        self._within("seed", 0, 2**32 - 1)
        require(0 < self.mask_rate <= 1, f"mask_rate must be above 0 and at most 1, not {self.mask_rate}.")
        require(
            min(self.mask_mix) >= 0 and math.isclose(sum(self.mask_mix), 1, abs_tol=1e-6),
            f"mask_mix must be three shares (mask, same, random) that sum to 1, not {self.mask_mix}.",
        )


@dataclass(frozen=True)
class OptimizerConfig(Settings):
    """The defaults are the paper's."""

    steps: int = 1_000_000
    lr: float = 1e-4
    warmup_steps: int = 10_000
    weight_decay: float = 0.01
    l2: float = 0.0
    clip_norm: float = 1.0
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-6

    def _check(self) -> None:
        self._within("steps", 1, 2**31 - 1)
        self._within("warmup_steps", 0, self.steps - 1)
        self._within("weight_decay l2 clip_norm", 0)
        require(self.lr > 0, f"lr must be above 0, not {self.lr}.")


@dataclass(frozen=True)
class Cadence(Settings):
    """Steps between a run's chores. The last step has them all."""

    log_every: int
    eval_every: int
    save_every: int


@dataclass(frozen=True)
class EvaluateSettings(Settings):
    seq_len: int | None = None
    """Tokens in a row. Default: that of the model's run, or 128."""
    batch_size: int = 32
    """Rows at a time. It does not change the scores."""
    eval_rows: int | None = None
    """Score only this many rows, a fixed sample. Default: all."""
    precision: Precision = "auto"
    """Type of the matrix products. auto: bfloat16 where the hardware has it."""

    def _check(self) -> None:
        self._within("batch_size eval_rows", 1)
        self._within("seq_len", MIN_SEQ_LEN, MAX_SEQ_LEN)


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
        try:
            codecs.encode("", self.encoding).decode(self.encoding)
        except (LookupError, TypeError, AttributeError):
            raise UsageError(f"unknown encoding {self.encoding!r}. Try utf-8, utf-16 or cp1252.") from None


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
