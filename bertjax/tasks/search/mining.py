"""Wrong passages that look right, for a reranker to learn from and to be scored on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np

from bertjax.data.finetuning.dev_split import token_keys
from bertjax.data.finetuning.examples import Example
from bertjax.errors import require
from bertjax.tasks.search.pairs import is_scored, passages_of
from bertjax.tasks.search.ranking import Row, similarities
from bertjax.tokenization.tokenizer import Tokenizer

Retriever = Callable[[Sequence[str], Sequence[str]], Iterator[Row]]
"""From queries and passages, to each query's similarity to every passage."""
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
"""BM25's k1 and b."""


def unopposed(examples: list[Example]) -> dict[str, str]:
    """The queries that have neither scores nor a wrong passage, each with its place."""
    opposed = {example.texts[0] for example in examples if is_scored(example) or example.label}
    return {example.texts[0]: example.place for example in examples if example.texts[0] not in opposed}


def judged_pairs(
    examples: list[Example], retriever: Retriever, tokenizer: Tokenizer, negatives: int
) -> list[Example]:
    """Pairs with the score 1 if they are right, or else 0. A query without wrong ones gets `negatives`."""
    if is_scored(examples[0]):
        return examples
    right = {example.texts for example in examples}
    if unopposed(examples):
        examples = examples + _mined(examples, retriever, tokenizer, negatives)
    pairs = {(example.texts[0], text): example.place for example in examples for text in passages_of(example)}
    return [Example(place, texts, float(texts in right)) for texts, place in pairs.items()]


def _mined(examples: list[Example], retriever: Retriever, tokenizer: Tokenizer, count: int) -> list[Example]:
    """The passages most like each query, but for itself and its right ones, however they are spelt."""
    given = [text for example in examples for text in passages_of(example)]
    keys = token_keys([*given, *(example.texts[0] for example in examples)], tokenizer, None)
    passages = list({keys[text]: text for text in given}.values())
    numbers = {keys[passage]: number for number, passage in enumerate(passages)}
    spared: dict[bytes, set[int]] = defaultdict(set)
    for query, passage in (example.texts for example in examples):
        spared[keys[query]] |= {numbers[keys[text]] for text in (query, passage) if keys[text] in numbers}

    places, mined = unopposed(examples), []
    for (query, place), row in zip(places.items(), retriever(list(places), passages), strict=True):
        row[list(spared[keys[query]])] = -np.inf
        nearest = np.argpartition(-row, min(count, len(row)) - 1)[:count]
        mined += [Example(place, (query, passages[n]), ()) for n in sorted(nearest) if row[n] > -np.inf]
    require(mined, "there is no wrong passage for any query. Give more pairs, or a column of negatives.")
    return mined


def bm25(tokenizer: Tokenizer, queries: Sequence[str], passages: Sequence[str]) -> Iterator[Row]:
    """By the rare tokens that they share (Robertson and Zaragoza 2009). It needs no model."""
    from scipy import sparse

    def counts(texts: Sequence[str]) -> sparse.csr_array:
        tokens = tokenizer.encode(list(texts))
        rows = np.repeat(np.arange(len(texts)), list(map(len, tokens)))
        cells = rows, np.fromiter(chain.from_iterable(tokens), int)
        return sparse.csr_array((np.ones(len(rows), np.float32), cells), (len(texts), len(tokenizer)))

    weights = counts(passages).tocoo()
    lengths, holders = weights.sum(1), np.bincount(weights.col, minlength=len(tokenizer))
    rarity = np.log1p((len(passages) - holders + 0.5) / (holders + 0.5))
    damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths / max(lengths.mean(), 1))
    weights.data *= rarity[weights.col] / (weights.data + damping[weights.row])
    return similarities(counts(queries), weights.tocsc(), "dot")
