"""What a model, its data and its optimizer are: frozen, checked once when built, and stored with a run."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from bertjax.errors import UsageError, require

Size = Literal["tiny", "mini", "small", "medium", "base", "large"]
Objective = Literal["mlm+nsp", "mlm", "ltr"]
Precision = Literal["auto", "float32", "bfloat16"]
Glue = Literal["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli"]
OptimizerName = Literal["adamw", "lamb", "muon"]
RecipeName = Literal["paper", "fast"]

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
        if not isinstance(value, tuple | list):
            return False
        kinds = arguments[:1] * len(value) if ... in arguments else arguments
        return len(value) == len(kinds) and all(map(_fits, value, kinds))
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, kind)


def _describe(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin is tuple:
        return f"a list, each {_describe(arguments[0])}" if ... in arguments else f"{len(arguments)} numbers"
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
        cls.require_names(values)
        return cls(**values)

    @classmethod
    def require_names(cls, values: Mapping[str, Any]) -> None:
        names = [field.name for field in fields(cls)]
        for name in values.keys() - names:
            close = difflib.get_close_matches(name, names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(names)}."
            raise UsageError(f"there is no setting {name}. {hint}")

    def changed(self, *names: str) -> list[str]:
        """Those of the names that are its fields and do not have their defaults."""
        return [
            each.name
            for each in fields(self)
            if each.name in names and getattr(self, each.name) != each.default
        ]

    def _check(self) -> None:
        """Rules beyond the types."""

    def _within(self, names: str, low: float, high: float = math.inf) -> None:
        bounds = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
        for name in names.split():
            value = getattr(self, name)
            require(value is None or low <= value <= high, f"{name} must be {bounds}, not {value}.")


@dataclass(frozen=True)
class ModelConfig(Settings):
    """A network's shape. The defaults are BERT base."""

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
    outputs: int = 0
    """Of the fine-tuning head."""
    bilstm: bool = False
    """A two-layer BiLSTM between the encoder and the fine-tuning head."""
    features: tuple[int, ...] = ()
    """If any, the encoder is frozen and the head reads these layers side by side. 0 is the embeddings."""
    head_dropout: float | None = None
    """Before a fine-tuning head. None: as `dropout`."""

    def _check(self) -> None:
        self._within("vocab_size", 1, MAX_VOCAB_SIZE)
        self._within("layers", 1, 1000)
        self._within("width heads ffn_width max_positions type_vocab_size", 1, 2**17)
        self._within("dropout attention_dropout head_dropout", 0, 0.99)
        require(self.width % self.heads == 0, f"width {self.width} is not a multiple of heads {self.heads}.")

    def layer_numbers(self, chosen: tuple[int, ...]) -> tuple[int, ...]:
        """With those that count back from the last made positive."""
        for each in chosen:
            require(
                -self.layers - 1 <= each <= self.layers,
                f"there is no layer {each}. The model has 0 (the embeddings) to {self.layers}, or -1.",
            )
        return tuple(each % (self.layers + 1) for each in chosen)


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
    optimizer: OptimizerName = "adamw"
    embedding_rate: float = 1.0
    """The embeddings' share of Adam's rate."""
    position_rate: float = 1.0
    """The positions' share of that. Below 1, they have no weight decay."""
    frozen: tuple[str, ...] = ()
    """Weights whose names start with one of these stay as they are."""

    def _check(self) -> None:
        self._within("steps", 1, 2**31 - 1)
        self._within("warmup_steps", 0, self.steps - 1)
        self._within("weight_decay l2 clip_norm", 0)
        require(self.lr > 0, f"lr must be above 0, not {self.lr}.")


@dataclass(frozen=True)
class HeadStart(Settings):
    """What a new model's weights hold before its first step."""

    neighbours: bool = True
    """The first layer's heads look at the tokens nearby and, in a model for pairs, for like tokens."""
    word_vectors: bool = True
    """Tokens that have like neighbours in the corpus have like embeddings."""
    frequencies: bool = True
    """It predicts each token as often as the corpus has it."""


@dataclass(frozen=True)
class Cadence(Settings):
    """Steps between a run's chores. The last step has them all."""

    log_every: int
    eval_every: int
    save_every: int
    save_minutes: float
    """The longest time between checkpoints."""
    keep: int
    """Checkpoints."""
    profile: bool
    diagnostics: bool


def as_flags(names: list[str]) -> str:
    return ", ".join("--" + each.replace("_", "-") for each in names)


def merit(metric: str, score: float) -> float:
    """A task's score, turned so that higher is better."""
    return -score if metric == "rmse" else score


@dataclass(frozen=True)
class TaskConfig(Settings):
    """How a fine-tuned model reads its input, and what its outputs mean."""

    name: str
    max_len: int
    """Tokens in a sequence or a window."""
    stride: int | None = None
    """Tokens from one window's start to the next's."""
    labels: tuple[str, ...] = ()
    """Each output's class or tag, or the names of a regression's several values."""
    positive: str | None = None
    """Of two classes, the one whose F1 is reported. None: the scored data decides."""
    metric: str | None = None
    """The score that ranks the epochs. None: the task's first."""
    shift: float = 0.0
    scale: float = 1.0
    """A regression's value is `shift + scale x output`."""
    pair: bool | None = None
    """Does it read two texts? None: unknown."""
    abstains: bool | None = None
    """May it say that a question has no answer? None: unknown."""
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    choice_columns: tuple[str, ...] = ()
    """These three are the columns that had to be named for training. Later files need not name them again."""
    seen_columns: tuple[str, ...] = ()
    """The training data's columns with obvious names, so that a later file is read by the same ones."""
    tags: tuple[str, ...] = ()
    """The tags that numbers in the training data stood for."""
    score_function: str | None = None
    """What sentence-transformers applies to a cross-encoder's outputs. It is only passed on to an export."""

    def _check(self) -> None:
        self._within("max_len", MIN_SEQ_LEN, 2**17)
        self._within("stride", 1)

    @property
    def kind(self) -> str:
        """The general task of which a GLUE task, or a user's own KIND:NAME, is a case."""
        name = self.name.partition(":")[0]
        return "regress" if name == "stsb" else "classify" if name in get_args(Glue) else name
