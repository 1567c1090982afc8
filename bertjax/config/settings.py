"""What a user may say to each command. The command line's flags are derived from these fields."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from bertjax.config.schema import (
    MAX_SEQ_LEN,
    MAX_STEP_TOKENS,
    MAX_VOCAB_SIZE,
    MIN_SEQ_LEN,
    NewFamily,
    OptimizerConfig,
    OptimizerName,
    Precision,
    RecipeName,
    RowConfig,
    Size,
)
from bertjax.config.validation import Settings
from bertjax.errors import UsageError, require

Pooling = Literal["mean", "cls", "max", "tokens"]
Format = Literal[
    "auto",
    "text",
    "bert",
    "markdown",
    "wikiextractor",
    "wikitext",
    "wiki40b",
    "aozora",
    "gutenberg",
    "jsonl",
    "csv",
    "tsv",
    "parquet",
]


def _require_encoding(name: str) -> None:
    try:
        codecs.encode("", name).decode(name)
    except (LookupError, TypeError, AttributeError):
        raise UsageError(f"unknown encoding {name!r}. Try utf-8, utf-16 or cp1252.") from None


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(Settings):
    vocab_size: int | None = None
    """Size of the vocabulary to train. Default: up to 30,522, as the text allows."""
    cased: bool = False
    """Keep letter case in a trained vocabulary."""
    mecab: bool = False
    """Split Japanese into words with MeCab before training a vocabulary."""
    bpe: bool = False
    """Train a byte-level BPE vocabulary, to which no text is unknown, in place of WordPiece."""
    encoding: str = "utf-8"
    """The encoding of the source files."""
    text_field: str | None = None
    """The column of the text in a table or dataset. Default: one with an obvious name."""
    format: Format = "auto"
    """How to read each file. auto: by its suffix and its first lines."""
    documents: Literal["file", "block", "line"] | None = None
    """What a document is. Default: a record, a block in the original BERT layout, or else the file."""
    exclude: Sequence[str] = ()
    """Files to leave out of folders and globs, by patterns such as '*.log' or 'old/NEWS.gz'."""
    shard: str | None = None
    """I/N: prepare only part I of N, from 0. Give pretrain all the parts."""
    some_shards: bool = False
    """Join shards even if others of their set are missing."""
    workers: int | None = None
    """Processes to use. Default: one for each core."""

    def _check(self) -> None:
        self._within("vocab_size", 1, MAX_VOCAB_SIZE)
        self._within("workers", 1, 1024)
        require(not (self.bpe and self.mecab), "--mecab goes with WordPiece. Leave out it or --bpe.")
        require(all(name.strip("./") for name in self.exclude), "each pattern in exclude must name files.")
        _require_encoding(self.encoding)
        require(
            self.shard is None
            or (re.fullmatch(r"[0-9]{1,5}/[0-9]{1,5}", self.shard) and self.shard_of[0] < self.shard_of[1]),
            f"shard must be I/N, with I from 0 to N - 1, such as 0/4. It is {self.shard!r}.",
        )

    @property
    def shard_of(self) -> tuple[int, int]:
        number, count = (self.shard or "0/1").split("/")
        return int(number), int(count)


@dataclass(frozen=True, kw_only=True)
class _Devices(Settings):
    group: ClassVar[str] = "device"

    precision: Precision = "auto"
    """Type of the matrix products in training. auto: bfloat16 where the hardware has it."""
    attention: Literal["auto", "plain"] = "auto"
    """auto: a fused kernel on a TPU or GPU, in bfloat16 and without attention dropout."""
    fsdp: int | None = None
    """Devices among which weights and optimizer state are divided. Default: 1, or as memory needs."""
    accumulate: int | None = None
    """Microbatches in which a step's rows go through the devices. Default: as many as memory needs."""
    remat: Literal["auto", "on", "off"] = "auto"
    """Recompute each layer in the backward pass, to save memory. auto: if one row would not fit."""

    def _check(self) -> None:
        super()._check()
        self._within("fsdp accumulate", 1)


@dataclass(frozen=True, kw_only=True)
class _Hosts(Settings):
    group: ClassVar[str] = "host"

    coordinator: str | None = None
    """HOST:PORT of process 0. A TPU slice or Slurm needs none of these three flags."""
    num_processes: int | None = None
    """Processes that train together. 1 keeps a process out of its Slurm step or slice."""
    process_id: int | None = None
    """This process's number, from 0."""

    def _check(self) -> None:
        super()._check()
        self._within("num_processes", 1)
        stated = [setting is not None for setting in (self.coordinator, self.num_processes, self.process_id)]
        require(
            all(stated) or not any(stated) or self.num_processes == 1,
            "give --coordinator, --num-processes and --process-id together.",
        )
        self._within("process_id", 0, (self.num_processes or 1) - 1)
        if self.coordinator is not None:
            port = re.fullmatch(r"[^/\s]+:(\d{1,5})", self.coordinator)
            require(
                port and 0 < int(port[1]) < 2**16, f"coordinator must be HOST:PORT, not {self.coordinator!r}."
            )


@dataclass(frozen=True, kw_only=True)
class _Logs(Settings):
    group: ClassVar[str] = "saving"

    save_minutes: float = 10.0
    """Longest time between checkpoints."""
    log_every: int | None = None
    """Steps between lines of metrics. Default: a hundredth of the run, between 10 and 100."""
    profile: bool = False
    """Write a JAX trace of five steps to RUN/tensorboard."""
    diagnostics: bool = False
    """With each held-out score, record how active each layer's units are, and their gradient."""

    def _check(self) -> None:
        super()._check()
        self._within("log_every", 1)
        require(self.save_minutes > 0, f"save_minutes must be above 0, not {self.save_minutes}.")


@dataclass(frozen=True, kw_only=True)
class RunSettings(_Hosts, _Devices, _Logs):
    """How a run uses its machines. None of it changes the mathematics, so any may be changed on resuming."""


@dataclass(frozen=True, kw_only=True)
class _Essentials(Settings):
    size: Size | None = None
    """The model's shape. Default: tiny, or the shape of --init."""
    recipe: RecipeName = "standard"
    """standard is the paper's from a better start. fast learns more in less time. All give a plain BERT."""
    steps: int = 10_000
    """Length of the run."""
    new_vocabulary: bool = False
    """Move the --init model to the corpus's vocabulary."""


@dataclass(frozen=True, kw_only=True)
class _Shape(Settings):
    group: ClassVar[str] = "model"

    family: NewFamily | None = None
    """The kind of encoder. Default: bert, or that of --init."""
    activation: str | None = None
    """gelu (default), gelu_tanh, relu, relu2, leaky_relu, leaky_relu:SLOPE, tanh, sigmoid or silu."""
    layers: int | None = None
    """Replaces the size's number of layers. With --init, its lowest are kept, or all are repeated."""
    width: int | None = None
    """Replaces the size's hidden width."""
    heads: int | None = None
    """Attention heads. Default: width / 64."""
    ffn_width: int | None = None
    """Feed-forward width. Default: 4 x width, or two thirds of that behind a gate."""
    dropout: float | None = None
    """Default: 0.1 or that of --init. fast: by the number of epochs, from 0."""
    attention_dropout: float | None = None
    """Dropout on attention probabilities. Default: 0. paper: as --dropout."""

    def _check(self) -> None:
        super()._check()
        self._within("layers width heads ffn_width", 1)


@dataclass(frozen=True, kw_only=True)
class _Targets(Settings):
    group: ClassVar[str] = "objective"

    objective: str | None = None
    """mlm+nsp (default: masked words and next sentences), mlm, ltr (left to right), or with your own."""
    mask_rate: float | None = None
    """Share of each sequence's tokens that are predicted. Default: 0.15. fast: 0.35."""
    mask_mix: tuple[float, float, float] = RowConfig.mask_mix
    """Shares of those that become [MASK], stay the same, and become a random token."""
    whole_word: bool = False
    """Mask all the pieces of a word together."""
    drills: bool | None = None
    """Add losses that teach comparing two texts and finding answers. Default: in a new fast run with nsp."""
    candidates: int | None = None
    """Tokens in a sampled softmax, or 0 for the whole vocabulary. Default: 0. fast: by the model's width."""

    def _check(self) -> None:
        super()._check()
        if self.candidates:
            self._within("candidates", 2, MAX_VOCAB_SIZE)


@dataclass(frozen=True, kw_only=True)
class _Batches(Settings):
    group: ClassVar[str] = "batch"

    seq_len: int = 128
    """Tokens in a row."""
    batch_size: int | None = None
    """Packed rows in a step, over all devices. Default: 32 to 256, by the run's length."""
    seed: int = 0
    """Decides initial weights, data order, masks and dropout."""
    phase2_seq_len: int | None = None
    """End the run on rows of this length, as the paper does with 512. Default: one phase."""
    phase2_steps: int | None = None
    """How many of --steps are in the second phase. Default: a tenth."""
    phase2_batch_size: int | None = None
    """Rows in a step of the second phase. Default: as --batch-size."""

    def _check(self) -> None:
        super()._check()
        self._within("seq_len phase2_seq_len", MIN_SEQ_LEN, MAX_SEQ_LEN)
        self._within("batch_size", 1, MAX_STEP_TOKENS // self.seq_len)


@dataclass(frozen=True, kw_only=True)
class _Optimizer(Settings):
    group: ClassVar[str] = "optimizer"

    lr: float | None = None
    """Peak learning rate. Default: by the model's shape and the run's length."""
    optimizer: OptimizerName | None = None
    """Default: adamw. fast: muon. lamb suits batches of thousands of rows."""
    warmup_steps: int | None = None
    """Default: a tenth of the run, at most 10,000."""
    weight_decay: float | None = None
    """Decoupled decay, on all but biases and LayerNorm. Default: 0.01. fast: by the number of epochs."""
    l2: float = OptimizerConfig.l2
    """Coupled L2 penalty on the same weights: l2 x weight is added to the gradient."""
    clip_norm: float = OptimizerConfig.clip_norm
    """Limit on the gradient's global norm. 0 turns clipping off."""


@dataclass(frozen=True, kw_only=True)
class _Saving(Settings):
    group: ClassVar[str] = "saving"

    save_every: int | None = None
    """Steps between checkpoints. Default: a tenth of the run, between 100 and 10,000."""
    keep: int = 3
    """How many of the newest checkpoints to keep."""
    eval_every: int | None = None
    """Steps between held-out scores. Default: a tenth of the run, between 500 and 10,000."""
    eval_rows: int | None = None
    """Most held-out rows to score. Default: 1,024, and at the end up to a tenth of those trained on."""

    def _check(self) -> None:
        super()._check()
        self._within("save_every keep eval_every eval_rows", 1)


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(RunSettings, _Saving, _Optimizer, _Batches, _Targets, _Shape, _Essentials):
    """What a user may say about a run. `defaults` fills in whatever is None."""

    def _check(self) -> None:
        super()._check()
        self._within("steps", 1)
        if self.phase2_seq_len is None:
            stated = self.phase2_steps is not None or self.phase2_batch_size is not None
            require(not stated, "a second phase needs --phase2-seq-len.")
        else:
            require(self.steps > 1, "two phases need at least 2 steps.")
            self._within("phase2_steps", 1, self.steps - 1)
            self._within(
                "phase2_batch_size" if self.phase2_batch_size is not None else "batch_size",
                1,
                MAX_STEP_TOKENS // self.phase2_seq_len,
            )


@dataclass(frozen=True, kw_only=True)
class PlanSettings(PretrainSettings):
    accelerator: str | None = None
    """A TPU slice (v5e-16, v4-32) or GPUs (h100, a100-80gb-8). Default: this machine."""
    price: float | None = None
    """What an hour of the whole slice costs."""
    utilisation: float = 0.4
    """Share of the devices' peak arithmetic that is assumed."""
    vocab_size: int | None = None
    """Default: that of the corpus or --init, or else 30,522."""

    def _check(self) -> None:
        super()._check()
        self._within("price", 0)
        self._within("utilisation", 0.001, 1)


@dataclass(frozen=True, kw_only=True)
class AblateSettings(PretrainSettings):
    seeds: int | None = None
    """Runs of each arm, from --seed on. Default: 3, or 1 for the finetuning study."""
    target_loss: float | None = None
    """Count the steps to this held-out loss. Default: the baseline's, half way through its run."""

    def _check(self) -> None:
        super()._check()
        self._within("seeds", 1, 1000)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    """For a user's own model. The optimizer is AdamW, as in pretraining."""

    steps: int = 1000
    """Length of the run."""
    batch_size: int = 256
    """Examples in a step."""
    lr: float = 1e-3
    """Peak learning rate."""
    seed: int = 0
    """Decides the data's order."""
    warmup_steps: int | None = None
    """Default: a tenth of the run."""
    weight_decay: float = OptimizerConfig.weight_decay
    """Decoupled decay, on matrices."""
    frozen: Sequence[str] = ()
    """Weights whose dotted names start with one of these, such as "teacher.", are used but not trained."""
    eval_every: int | None = None
    """Steps between held-out scores. Default: a tenth of the run."""
    diagnostics: bool = False
    """With each score, record how active each layer's units are, and their gradient."""

    def _check(self) -> None:
        self._within("steps batch_size eval_every", 1)
        self._within("seed", 0, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    """How to find the texts in a file."""

    group: ClassVar[str] = "table"

    text_column: str | None = None
    """The column of the text, or of a pair's first or the question. Default: one with an obvious name."""
    header: Sequence[str] = ()
    """Names for the columns of a CSV or TSV file that has none."""
    encoding: str = "utf-8"
    """The encoding of the files."""

    def _check(self) -> None:
        super()._check()
        _require_encoding(self.encoding)


@dataclass(frozen=True, kw_only=True)
class TableSettings(TextSettings):
    """How to find a task's examples in a file."""

    group: ClassVar[str] = "table"

    pair_column: str | None = None
    """The column of a pair's second text, or of the passage."""
    label_column: str | None = None
    """The column of the label, value, answers, tags or entities."""
    choice_columns: Sequence[str] = ()
    """The columns of the choices, in order."""


@dataclass(frozen=True, kw_only=True)
class LabelSettings(TableSettings):
    """How to read their labels."""

    group: ClassVar[str] = "table"

    tags: Sequence[str] = ()
    """For ner data that has numbers for tags: the tag of each number, from 0."""
    skip_bad_rows: bool = False
    """Leave out and count the rows that cannot be read, in place of stopping."""
    literal_labels: bool = False
    """Take each label as it stands, even -, -1, one that joins others, or a rejected record's."""


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """For the task embed."""

    group: ClassVar[str] = "search"

    query_prompt: str | None = None
    """A text to put before each query. Default: the model's prompt named query."""
    passage_prompt: str | None = None
    """The same for passages. Default: the model's prompt named document, passage or corpus."""


@dataclass(frozen=True, kw_only=True)
class _SearchTraining(SearchSettings):
    group: ClassVar[str] = "search"

    matryoshka: Sequence[int] = ()
    """For embed: also train the vectors' first that many values, so that they can be cut to those lengths."""
    negatives: int = 4
    """For rerank on plain pairs: how many wrong passages are mined for each query."""

    def _check(self) -> None:
        super()._check()
        self._within("negatives", 1, 256)


@dataclass(frozen=True, kw_only=True)
class _Finetuning(_SearchTraining, LabelSettings):
    epochs: int = 3
    """Passes over the training data. The one that scores best on the dev data is kept."""
    lr: float | None = None
    """Peak learning rate. Default: by the model's width, from 3e-4 for tiny to 2e-5 for large."""
    batch_size: int = 32
    """Examples in a step, over all devices. Each window of a long text counts as one."""
    max_len: int | None = None
    """Tokens in an example or a window. Default: 128, 384 for squad, or a kept head's or embedder's own."""
    stride: int | None = None
    """Tokens from one window's start to the next's. Default: half a window, at most 128."""
    seed: int = 0
    """Decides the head's initial weights, data order and dropout."""
    metric: str | None = None
    """The score that chooses the best epoch. Default: the task's first."""
    keep_overlap: bool = False
    """Train even on examples that have a dev example's tokens, as published benchmarks do."""

    layers: int | None = None
    """Keep only this many of the model's layers, or repeat them to have more."""
    bilstm: bool = False
    """Put a two-layer BiLSTM between the encoder and the head."""
    features: Sequence[int] = ()
    """Freeze the encoder, and train the head on these layers. -1 is the last, and 0 the embeddings."""
    dropout: float | None = None
    """In the encoder and before the head. Default: 0.1, or 0 up to width 128, or a classifier_dropout."""
    attention_dropout: float | None = None
    """On attention probabilities. Any prevents fused attention. Default: 0, or --dropout if stated."""
    warmup_steps: int | None = None
    """Default: a tenth of the run."""
    weight_decay: float = OptimizerConfig.weight_decay
    """Decoupled decay (AdamW), on all but biases and LayerNorm."""

    save_every: int = 1000
    """Steps between checkpoints, beside the one after each epoch."""

    def _check(self) -> None:
        super()._check()
        self._within("stride save_every layers", 1)
        self._within("epochs", 1, 10_000)
        self._within("batch_size", 1, 2**16)
        self._within("max_len", MIN_SEQ_LEN, MAX_SEQ_LEN)
        self._within("seed", 0, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(RunSettings, _Finetuning):
    """What a user may say about fine-tuning."""


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(TextSettings):
    max_len: int | None = None
    """Tokens in a text or a window. Default: the model's own length."""
    batch_size: int | None = None
    """Packed rows at a time, which changes only speed and memory. Default: by the device."""
    precision: Precision = "float32"
    """Type of the matrix products. bfloat16 is faster, and right to about two digits."""

    def _check(self) -> None:
        super()._check()
        self._within("batch_size", 1, 2**16)
        self._within("max_len", MIN_SEQ_LEN, MAX_SEQ_LEN)


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(InferenceSettings, SearchSettings, LabelSettings):
    task: Literal["embed", "rerank"] | None = None
    """Score any model as an embedder, or one with a single output as a reranker. Default: its own task."""
    dimensions: int | None = None
    """For an embedder: use only that many of a vector's first values."""
    seq_len: int | None = None
    """For a pretrained model: tokens in a row. Default: that of its run, or 128."""
    eval_rows: int | None = None
    """For a pretrained model: score only this many rows, a fixed sample. Default: all."""

    def _check(self) -> None:
        super()._check()
        self._within("eval_rows dimensions", 1)
        self._within("seq_len", MIN_SEQ_LEN, MAX_SEQ_LEN)


@dataclass(frozen=True, kw_only=True)
class PredictSettings(InferenceSettings, TableSettings):
    all_scores: bool = False
    """Also give the score of every class or choice."""
    abstain: bool = False
    """Let a Hugging Face model that was trained on SQuAD 2.0 say that there is no answer."""


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(InferenceSettings):
    pooling: Pooling | None = None
    """How a text's vector comes from its tokens', or each keeps its own. Default: the model's, or mean."""
    layers: Sequence[int] = (-1,)
    """Layers whose outputs are set side by side. -1 is the last, and 0 the embeddings."""
    normalize: bool | None = None
    """Scale each vector to length 1. Default: if the model's settings do."""
    prompt: str | None = None
    """The name of one of the model's prompts, or a text to put before each. Default: the model's."""
    dimensions: int | None = None
    """Keep only that many of a vector's first values, before any scaling to length 1."""
    plain: bool = False
    """Ignore the model's sentence-transformers settings."""

    def _check(self) -> None:
        super()._check()
        self._within("dimensions", 1)
        require(self.layers, "layers must name at least one layer.")
