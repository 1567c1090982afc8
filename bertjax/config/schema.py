"""What a model, its data and its optimizer are: frozen, checked once when built, and stored with a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from bertjax.config.documentation import documented
from bertjax.config.validation import Settings
from bertjax.errors import require

Size = Literal["tiny", "mini", "small", "medium", "base", "large"]
Precision = Literal["auto", "float32", "bfloat16"]
Glue = Literal["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli"]
OptimizerName = Literal["adamw", "lamb", "muon"]
NewFamily = Literal["bert", "modernbert"]
RecipeName = Literal["standard", "paper", "fast"]

MIN_SEQ_LEN = 8
MAX_SEQ_LEN = 16_384
MAX_STEP_TOKENS = 2**26
MAX_VOCAB_SIZE = 2_000_000


@documented
@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    """A network's shape. The defaults are BERT base."""

    vocab_size: int = 30_522
    """Tokens in the vocabulary."""
    layers: int = 12
    """Of the encoder."""
    width: int = 768
    """Of a token's vector."""
    heads: int = 12
    """Of attention."""
    ffn_width: int = 3072
    """Units in a feed-forward block."""
    max_positions: int = 512
    """The most tokens in a sequence."""
    type_vocab_size: int = 2
    """Kinds of segment."""
    activation: str = "gelu"
    """A built-in or registered one's name."""
    dropout: float = 0.1
    """After the embeddings and each block."""
    attention_dropout: float = 0.1
    """On attention probabilities."""
    norm_epsilon: float = 1e-12
    """Added to the variance in each norm."""
    causal: bool = False
    """Whether a token sees only those before it."""
    pooler: bool = True
    """Whether there is a dense layer on a sequence's first token."""
    outputs: int = 0
    """Of the fine-tuning head."""
    bilstm: bool = False
    """A two-layer BiLSTM between the encoder and the fine-tuning head."""
    features: tuple[int, ...] = ()
    """If any, the encoder is frozen and the head reads these layers side by side. 0 is the embeddings."""
    head_dropout: float | None = None
    """Before a fine-tuning head. None: as `dropout`."""
    family: str = "bert"
    """The kind of encoder."""
    embedding_width: int | None = None
    """Of the embeddings' tables, if they are narrower than the layers, as a small ELECTRA's are."""
    window: int = 128
    """In ModernBERT's local layers, a token sees half this many to each side."""
    global_every: int = 3
    """One of that many of ModernBERT's layers sees the whole sequence, from the first on."""
    rotary_bases: tuple[float, float] = (160_000.0, 10_000.0)
    """Of the angles by which ModernBERT marks positions, in its global layers and in its local ones."""
    sequence_pooling: Literal["cls", "mean"] = "cls"
    """Whether a head for whole sequences reads the first token, or the mean of all."""
    projection_widths: tuple[int, ...] = ()
    """Of an embedder's pooled vector and of each dense layer after it, if there are any."""

    def _check(self) -> None:
        self._within("vocab_size", 1, MAX_VOCAB_SIZE)
        self._within("layers global_every", 1, 1000)
        self._within("window", 2)
        require(min(self.rotary_bases) > 0, f"rotary_bases must be above 0, not {self.rotary_bases}.")
        self._within("width embedding_width heads ffn_width max_positions type_vocab_size", 1, 2**17)
        self._within("dropout attention_dropout head_dropout", 0, 0.99)
        require(self.width % self.heads == 0, f"width {self.width} is not a multiple of heads {self.heads}.")

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width

    def layer_numbers(self, numbers: Sequence[int]) -> tuple[int, ...]:
        """With those that count back from the last made positive."""
        for number in numbers:
            require(
                -self.layers - 1 <= number <= self.layers,
                f"there is no layer {number}. The model has 0 (the embeddings) to {self.layers}, or -1.",
            )
        return tuple(number % (self.layers + 1) for number in numbers)


@documented
@dataclass(frozen=True)
class RowConfig(Settings):
    """How a corpus becomes rows and targets. The defaults are the paper's."""

    objective: str = "mlm+nsp"
    """The names of the objectives, joined by +."""
    seq_len: int = 128
    """Tokens in a row."""
    mask_rate: float = 0.15
    """Share of each sequence's tokens that are predicted."""
    mask_mix: tuple[float, float, float] = (0.8, 0.1, 0.1)
    """Shares of the targets that become [MASK], stay the same, and become a random token."""
    whole_word: bool = False
    """Whether all the pieces of a word are masked together."""
    seed: int = 0
    """Decides the rows' order, pairs and masks."""
    drills: bool = False
    """Whether the rows also train the losses that teach comparing two texts."""

    def _check(self) -> None:
        self._within("seq_len", MIN_SEQ_LEN, MAX_SEQ_LEN)
        self._within("seed", 0, 2**32 - 1)
        require(0 < self.mask_rate <= 1, f"mask_rate must be above 0 and at most 1, not {self.mask_rate}.")
        require(
            min(self.mask_mix) >= 0 and math.isclose(sum(self.mask_mix), 1, abs_tol=1e-6),
            f"mask_mix must be three shares (mask, same, random) that sum to 1, not {self.mask_mix}.",
        )


@documented
@dataclass(frozen=True)
class OptimizerConfig(Settings):
    """An optimizer and its schedule. The defaults are the paper's."""

    steps: int = 1_000_000
    """At which the rate has fallen to 0."""
    lr: float = 1e-4
    """The peak rate."""
    warmup_steps: int = 10_000
    """Over which the rate rises from 0."""
    weight_decay: float = 0.01
    """Decoupled, on matrices."""
    l2: float = 0.0
    """A coupled penalty on matrices."""
    clip_norm: float = 1.0
    """Limit on the gradient's global norm. 0 turns clipping off."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam's."""
    epsilon: float = 1e-6
    """Adam's."""
    optimizer: OptimizerName = "adamw"
    """Which rule gives a step's direction."""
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
class Intervals(Settings):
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
    gives_logit: bool = False
    """Whether its one value is a logit, to which transformers' pipeline applies a sigmoid."""
    score_function: str | None = None
    """What sentence-transformers applies to a cross-encoder's outputs."""
    matryoshka: tuple[int, ...] = ()
    """Shorter lengths at which an embedder's vectors are trained too."""

    def _check(self) -> None:
        self._within("max_len", MIN_SEQ_LEN, 2**17)
        self._within("stride", 1)

    @property
    def kind(self) -> str:
        """The general task of which a GLUE task, or a user's own KIND:NAME, is a case."""
        name = self.name.partition(":")[0]
        return "regress" if name == "stsb" else "classify" if name in get_args(Glue) else name
