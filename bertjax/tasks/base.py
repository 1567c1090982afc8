"""What every task on texts does: records to examples, examples to units, and outputs to predictions."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config import TaskConfig
from bertjax.data.columns import LABELS, TEXTS, Columns
from bertjax.data.examples import Example, as_text, is_missing
from bertjax.data.labels import Numbering
from bertjax.data.sources import is_name
from bertjax.data.tables import Expected, Plain, Record, accepted_by, parsed, read_tables
from bertjax.data.units import Unit
from bertjax.errors import UsageError, require
from bertjax.model.dropout import Noise
from bertjax.model.heads import Network
from bertjax.settings import TableSettings, TextSettings
from bertjax.tokenizer import Tokenizer

CHUNK_CHARACTERS = 2**19
Prediction = dict[str, Any]
Parser = Callable[[str, Record], Example]
"""From a record and its place."""


class Encoded(NamedTuple):
    units: list[Unit]
    cut: bool = False
    """Whether some of the text was left out."""
    notes: Any = None
    """Whatever the task needs to decode the outputs."""


@dataclass(frozen=True)
class TextTask(ABC):
    """All that is needed to run a network over a file."""

    config: TaskConfig
    tokenizer: Tokenizer = field(hash=False)
    all_scores: bool = field(default=False, kw_only=True)
    """Whether a prediction lists the score of every class or choice."""

    head: ClassVar[str] = "sequence"
    usual_header: ClassVar[tuple[str, ...]] = ()
    """For the task's published files, if they have no header."""

    listed: ClassVar[Sequence[str]] = "text", "text_pair"
    """What a record is that comes as a list."""

    @property
    def chunk_characters(self) -> int:
        """Enough to pack well, and few enough to hold with their outputs."""
        return CHUNK_CHARACTERS

    @property
    def every_token(self) -> bool:
        """Whether there may be an output for each token, and not just one for each sequence."""
        return self.head != "sequence"

    @abstractmethod
    def parser(self, columns: Columns, settings: Any, labelled: bool) -> Parser:
        """For a table with these columns. Raises a UsageError if they will not do."""

    @abstractmethod
    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        """The units' labels and weights matter only in `training`."""

    def forward(self, network: Network, inputs: Inputs, columns: Array, noise: Noise | None = None) -> Array:
        """[rows, slots, outputs]. In training there is `noise`, for dropout."""
        return network(inputs, {self.head: columns}, noise)[self.head]

    @abstractmethod
    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        """From [slots, outputs] for each of the example's units."""

    def plain_format(self, labelled: bool) -> Plain:
        """What a file is, unless its name says otherwise."""
        return "delimited" if labelled or self.config.pair else "lines"

    def read(self, data: Any, settings: TextSettings, labelled: bool = False) -> Iterator[Example]:
        def parser(columns: Columns) -> Parser:
            return self.parser(columns, settings, labelled)

        plain = self.plain_format(labelled)
        expected = Expected(
            plain, accepted_by(parser), self.usual_header, labelled, self.listed, not labelled
        )
        for table in read_tables(data, settings, expected):
            yield from parsed(table, parser)

    def text_column(
        self, columns: Columns, settings: TextSettings, *tiers: str, what: str = "the text"
    ) -> str:
        remembered = (*self.config.text_columns, None)[0]
        return columns.need(
            what, settings.text_column, *(tiers or TEXTS), flag="--text-column", remembered=remembered
        )

    @property
    def pair_column(self) -> str | None:
        return (*self.config.text_columns, None, None)[1]

    def label_column(
        self, columns: Columns, settings: TableSettings, *tiers: str, what: str = "the label"
    ) -> str:
        remembered = self.config.label_column
        return columns.need(
            what, settings.label_column, *(tiers or LABELS), flag="--label-column", remembered=remembered
        )

    def sequence(
        self, first: Sequence[int], second: Sequence[int] | None = None
    ) -> tuple["array[int]", tuple[int, int]]:
        """The ids of `[CLS] first [SEP]` or `[CLS] first [SEP] second [SEP]`, and its segments' lengths."""
        cls, sep = self.tokenizer.special_id("cls"), self.tokenizer.special_id("sep")
        ids = array("i", [cls, *first, sep] if second is None else [cls, *first, sep, *second, sep])
        return ids, (len(first) + 2, len(ids) - len(first) - 2)

    def cut_sequence(
        self, first: Sequence[int], second: Sequence[int] | None = None
    ) -> tuple["array[int]", tuple[int, int], bool]:
        """The same within `max_len`, and whether it was cut. The longer text loses its end first."""
        if second is None:
            room = self.config.max_len - 2
            return *self.sequence(first[:room]), len(first) > room
        room = self.config.max_len - 3
        kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
        return *self.sequence(first[:kept], second[: room - kept]), len(first) + len(second) > room


class LabelledTask(TextTask):
    """And to train it and score it."""

    max_len: ClassVar[int] = 128
    """The default."""
    metrics: ClassVar[tuple[str, ...]]
    """The scores to report. The first ranks a run's epochs."""

    @property
    def outputs(self) -> int:
        return len(self.config.labels) or 1

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.config.labels)

    def read_labelled(self, data: Any, settings: TableSettings) -> list[Example]:
        examples = list(self.read(data, settings, labelled=True))
        require(examples, f"{_name_of(data)} holds no examples.")
        return examples

    def learn(self, examples: list[Example]) -> TaskConfig:
        """The config, with what the training examples settle: the labels, for one."""
        return self.config

    def needs(self, example: Example) -> Iterable[Hashable]:
        """The labels that a model must have to get the example right."""
        return ()

    def subject(self, example: Example) -> str:
        """Examples with the same subject give each other away, so a split keeps them together."""
        return "\n".join(example.texts)

    def check(self, examples: list[Example]) -> None:
        """Raises a UsageError if their labels do not suit the model or their texts."""

    @abstractmethod
    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        """[rows, slots]. The step weighs them by the targets' weights."""

    @abstractmethod
    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        """Those in `metrics`, at least."""


def _name_of(data: Any) -> str:
    names = data if isinstance(data, list | tuple) and data else [data]
    return ", ".join(map(str, names)) if all(map(is_name, names)) else "the data"


def text_of(record: Record, column: str, labelled: bool) -> str:
    """An empty text cannot be learnt from. It gets a prediction, so that the output's lines stay in step."""
    text = as_text(record.get(column))
    if column not in record or (labelled and not text.strip()):
        raise UsageError("the text is missing.")
    return text


def label_of(record: Record, column: str) -> Any:
    if is_missing(record.get(column)):
        raise UsageError("the label is missing.")
    return record[column]


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
