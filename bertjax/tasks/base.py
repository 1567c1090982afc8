"""What every task on texts does: records to examples, examples to units, and outputs to predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import LabelSettings, TableSettings, TextSettings
from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.labels import Numbering
from bertjax.data.finetuning.units import Unit
from bertjax.data.sources.finding import is_name
from bertjax.data.tables.annotations import NO_GOLD, NoGoldLabel, is_rejected, was_annotated
from bertjax.data.tables.cells import as_text, is_missing
from bertjax.data.tables.columns import LABELS, TEXTS, Columns, key
from bertjax.data.tables.readers import Expected, Plain, Record, Table, accepted_by, parsed, read_tables
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.model.dropout import Noise
from bertjax.model.network import Network
from bertjax.tokenization.framing import Framed
from bertjax.tokenization.tokenizer import Tokenizer

CHUNK_CHARACTERS = 2**19
Prediction = dict[str, Any]
Parser = Callable[[str, Record], Example]
"""From a record and its place."""


class Encoded(NamedTuple):
    """One example's `units`, whether its text was `cut`, and any `notes` that `decode` needs."""

    units: list[Unit]
    cut: bool = False
    notes: Any = None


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

    def forward(
        self, network: Network, inputs: Inputs, positions: Array, noise: Noise | None = None
    ) -> Array:
        """[rows, slots, outputs]. In training there is `noise`, for dropout."""
        return network(inputs, {self.head: positions}, noise)[self.head]

    @abstractmethod
    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        """From [slots, outputs] for each of the example's units."""

    def plain_format(self, labelled: bool) -> Plain:
        """What a file is, unless its name says otherwise."""
        return "delimited" if labelled or self.config.pair else "lines"

    def read(self, data: Any, settings: TextSettings) -> Iterator[Example]:
        """One example for each row, without its label."""
        for table in self.tables(data, settings, labelled=False):
            yield from parsed(table, lambda columns: self.parser(columns, settings, False))

    def tables(self, data: Any, settings: TextSettings, labelled: bool) -> Iterator[Table]:
        def remembering(columns: Columns) -> Columns:
            return replace(columns, seen=self.config.seen_columns)

        suffices = accepted_by(lambda columns: self.parser(remembering(columns), settings, labelled))
        plain = self.plain_format(labelled)
        expected = Expected(plain, suffices, self.usual_header, labelled, self.listed, in_step=not labelled)
        for table in read_tables(data, settings, expected):
            yield table._replace(columns=remembering(table.columns))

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
    ) -> tuple[Any, tuple[int, int]]:
        """The ids of one text or a pair, framed, and the lengths of its segments."""
        return self.tokenizer.frame.around(first, second)[:2]

    def cut_sequence(self, first: Sequence[int], second: Sequence[int] | None = None) -> Framed:
        """The same within `max_len`, and whether it was cut."""
        return self.tokenizer.frame.within(self.config.max_len, first, second)

    def as_sequences(self, examples: Sequence[Example], targets: Sequence[Any]) -> Iterator[Encoded]:
        """Each example's text or pair as one sequence, with its target at the first token."""
        pieces = iter(self.tokenizer.encode([text for example in examples for text in example.texts]))
        for example, target in zip(examples, targets, strict=True):
            ids, parts, cut = self.cut_sequence(*[next(pieces) for _ in example.texts])
            yield Encoded([Unit(ids, parts, (0,), (target,), (1,))], cut)


@dataclass
class Labelled:
    """The examples in some labelled data, and what else was in it."""

    examples: list[Example] = field(default_factory=list)
    columns: set[str] = field(default_factory=set)
    """Those with a name that the task looked for."""
    no_gold: int = 0
    """How many rows have no gold label."""


class LabelledTask(TextTask):
    """A task that can be trained and scored. docs/extending.md shows how to write one.

    bertjax builds it from its `config`, the model's `tokenizer` and the user's `all_scores`.
    """

    max_len: ClassVar[int] = 128
    """The default."""
    metrics: ClassVar[tuple[str, ...]]
    """The scores to report. The first ranks a run's epochs, unless the user names another."""
    reads_verdicts: ClassVar[bool] = True
    """Whether an `answer` of "reject" is an annotator's verdict, and not the label itself."""

    @property
    def ranked_by(self) -> str:
        return self.config.metric or self.metrics[0]

    def metrics_for(self, examples: list[Example]) -> tuple[str, ...]:
        """Those of `metrics` that these examples allow."""
        return self.metrics

    @property
    def outputs(self) -> int:
        return len(self.config.labels) or 1

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.config.labels)

    def read_labelled(self, data: Any, settings: LabelSettings) -> Labelled:
        """Once the task has its labels, an example with another is a bad row."""
        found, bad = Labelled(), BadRows(settings.skip_bad_rows)
        for table in self.tables(data, settings, labelled=True):
            for example in parsed(table, lambda columns: self._gold_parser(columns, settings), bad.add):
                found.examples += [example] if example else []
                found.no_gold += example is None
            found.columns |= table.columns.noticed
        gold = self.gold(found.examples, settings)
        found.no_gold += len(found.examples) - len(gold)
        found.examples = self.with_final_labels(gold, bad) if gold else []
        bad.settle()
        if found.no_gold:
            log.info(f"Left out {found.no_gold:,} rows of {_name_of(data)} that have no gold label.")
        require(found.examples, f"{_name_of(data)} holds no examples.")
        return found

    def _gold_parser(self, columns: Columns, settings: LabelSettings) -> Callable[..., Example | None]:
        parse = self.parser(columns, settings, True)
        named = settings.text_column, settings.pair_column, settings.label_column, self.config.label_column
        answer_is_data = "answer" in map(key, (*named, *self.config.text_columns))
        verdicts = self.reads_verdicts and not (settings.literal_labels or answer_is_data)
        has_annotators = not {"annotator", "annotationid"}.isdisjoint(columns.keys)

        def parse_gold(place: str, record: Record) -> Example | None:
            try:
                return None if verdicts and is_rejected(record) else parse(place, record)
            except NoGoldLabel:
                return None
            except UsageError:
                if has_annotators and not was_annotated(record):  # As in Label Studio's JSON-MIN.
                    return None
                raise

        return parse_gold

    def gold(self, examples: list[Example], settings: LabelSettings) -> list[Example]:
        """Without those whose label only marks the lack of one."""
        return examples

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        """Their labels, as far as only the whole column shows what they mean, or whether they fit."""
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

    @abstractmethod
    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        """[rows, slots]. The step weighs them by the targets' weights."""

    def to_predict(self, examples: list[Example]) -> list[Example]:
        """Those whose predictions `score` needs."""
        return examples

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
    cell = record.get(column)
    if cell is NO_GOLD:
        raise NoGoldLabel
    if isinstance(cell, UsageError):
        raise cell
    require(not is_missing(cell), "the label is missing.")
    return cell


def sigmoid(logits: np.ndarray | np.floating) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
