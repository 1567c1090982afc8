"""Reading what search learns from: queries with their right passages, or pairs of texts with a score."""

import re
from dataclasses import replace
from typing import Any, ClassVar

from bertjax.config.schema import TaskConfig
from bertjax.config.settings import TableSettings
from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.labels import NO_AND_YES, folded, label_text, with_numbers
from bertjax.data.tables.cells import as_text, unpacked
from bertjax.data.tables.columns import PAIRS, Columns, key
from bertjax.data.tables.readers import Plain, Record
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.tasks.base import LabelledTask, Parser, label_of, text_of
from bertjax.tasks.search.ranking import RANKING_SCORES

MAX_NEGATIVES = 256
_QUERIES = "anchor query", "question"
_POSITIVES = "positive positives pos"
_PASSAGES = _POSITIVES, "passage document doc context paragraph", "answer response text sentence text_pair"
_SCORES = (
    "score relevance label labels gold_label",
    "similarity similarity_score relevant is_relevant rel grade judgment gold y is_duplicate quality",
)
_NEGATIVES = re.compile(r"(hard)?neg(ative)?s?\d*")


def is_scored(example: Example) -> bool:
    return not isinstance(example.label, tuple)


def passages_of(example: Example) -> tuple[str, ...]:
    """Its right one, and then any that are known to be wrong."""
    return (example.texts[1], *(() if is_scored(example) else example.label))


class PairTask(LabelledTask):
    """An example's texts are a query and a passage.

    Its label is their score or, if the passage is simply the right one, a tuple of any wrong ones.
    """

    metrics: ClassVar[tuple[str, ...]] = *RANKING_SCORES, "spearman"
    reads_verdicts = False

    def plain_format(self, labelled: bool) -> Plain:
        return "delimited"

    def parser(self, columns: Columns, settings: TableSettings, labelled: bool) -> Parser:
        query, passage = self.pair_columns(columns, settings)
        if not labelled:
            return lambda place, record: Example(
                place, (text_of(record, query, labelled), text_of(record, passage, labelled))
            )
        negatives = [name for name in columns.keys if _NEGATIVES.fullmatch(name) and name != passage]
        # Beside a positive, a score is that of the tool that mined it.
        obvious = () if negatives or passage in _POSITIVES.split() else _SCORES
        remembered = self.config.label_column if columns.has(self.config.label_column) else None
        score = columns.find(settings.label_column, *obvious, flag="--label-column", remembered=remembered)

        def parse(place: str, record: Record) -> Example:
            first = text_of(record, query, labelled)
            if score:
                texts = first, text_of(record, passage, labelled)
                return Example(place, texts, label_text(label_of(record, score)))
            right = _texts_in(record.get(passage))
            wrong = tuple(text for name in negatives for text in _texts_in(record.get(name)))
            require(right, "the passage is missing.")
            require(len(wrong) <= MAX_NEGATIVES, f"there are over {MAX_NEGATIVES} negatives.")
            return Example(place, (first, *right), wrong)

        return parse

    def pair_columns(self, columns: Columns, settings: TableSettings) -> tuple[str, str]:
        remembered = [name if columns.has(name) else None for name in (*self.config.text_columns, None, None)]
        query = columns.find(settings.text_column or remembered[0], *_QUERIES, flag="--text-column")
        if not query and not settings.pair_column:
            for first, second in (pair for pair in PAIRS if columns.has(*pair)):
                return columns.named(first), columns.named(second)
        query = query or self.text_column(columns, settings, what="the query")
        tiers = [" ".join(name for name in tier.split() if key(name) != query) for tier in _PASSAGES]
        named = settings.pair_column or remembered[1]
        return query, columns.need("the passage", named, *tiers, flag="--pair-column")

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        scored = [example for example in examples if is_scored(example)]
        if not scored:
            return [pair for example in examples for pair in _one_passage_each(example)]
        require(len(scored) == len(examples), "some of the files have scores, and others do not.")
        names = {folded(example.label) for example in examples}
        for no, yes in (pair for pair in NO_AND_YES if names <= set(pair)):
            require(names != {no}, "every pair is marked as wrong.")
            if names == {yes}:
                return [example._replace(label=()) for example in examples]
            return [example._replace(label=float(folded(example.label) == yes)) for example in examples]
        return with_numbers(examples, bad)

    def learn(self, examples: list[Example]) -> TaskConfig:
        config = replace(self.config, pair=True)
        if not is_scored(examples[0]):
            log.info("Each pair counts as right. If a column scores them, name it with --label-column.")
            return config
        scores = [example.label for example in examples]
        low, high = min(scores), max(scores)
        if low == high:
            raise UsageError(f"every training pair has the score {low:g}. If all are right, leave it out.")
        return config if low >= 0 and high <= 1 else replace(config, shift=low, scale=high - low)

    def share(self, example: Example) -> float:
        """Its score, from 0 to 1."""
        return (example.label - self.config.shift) / self.config.scale

    def subject(self, example: Example) -> str:
        return example.texts[0]


def _texts_in(cell: Any) -> list[str]:
    """A cell holds one text, a list of them, or none."""
    listed = unpacked(cell)
    is_list = isinstance(listed, list | tuple) and all(isinstance(item, str) for item in listed)
    return [text for text in map(as_text, listed if is_list else [cell]) if text.strip()]


def _one_passage_each(example: Example) -> list[Example]:
    """The wrong passages are dealt out among the right ones."""
    query, *right = example.texts
    return [
        Example(example.place, (query, passage), example.label[number :: len(right)])
        for number, passage in enumerate(right)
    ]
