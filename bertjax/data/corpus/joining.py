"""Which documents a corpus trains on and which it holds out, from all its parts and any other corpora."""

from typing import Any, NamedTuple

import numpy as np

from bertjax.data.corpus.bundles import Bundle
from bertjax.data.corpus.holdout import cut_ending, hold_out_documents
from bertjax.data.corpus.overlap import copied_sentences, without
from bertjax.data.corpus.parts import Parts
from bertjax.data.corpus.prepared import Corpus
from bertjax.data.corpus.writer import CorpusWriter
from bertjax.data.sources.opening import no_text
from bertjax.data.text.documents import Tally
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.tokenization.coverage import Unknown

_ENOUGH_TOKENS = 100
"""To judge a vocabulary by."""


class Given(NamedTuple):
    """What was given to train on, or to hold out."""

    bundles: list[Bundle]
    corpora: list[Corpus]


def join(
    writer: CorpusWriter, parts: Parts, training: Given, held_out: Given, shard: str | None
) -> dict[str, Any]:
    """Writes the corpus's arrays, and returns what its manifest says of them."""
    tally = Tally()
    tally.readings.update(["corpus"] * len(training.corpora + held_out.corpora))
    train = [writer.add(parts.read(training.bundles, tally))]
    unknown_characters = tally.characters["unknown"] / max(tally.characters["all"], 1)
    valid = [writer.add(parts.read(held_out.bundles, tally))]
    require(len(train[0]) or not shard, f"shard {shard} has no text. Use fewer shards.")
    for given, (numbers,) in (training, train), (held_out, valid):
        if given.bundles and not len(numbers):
            raise no_text([share.source for bundle in given.bundles for share in bundle.shares])

    for corpus in training.corpora:
        trained_on, held = writer.add_corpus(corpus)
        # If each shard has chosen text to hold out, all of it together would be too much.
        if corpus.manifest["shard"][1] > 1 and corpus.manifest["held_out"] != "given":
            train.append(np.union1d(trained_on, held))
        else:
            train.append(trained_on)
            valid.append(held)
    for corpus in held_out.corpora:
        valid += writer.add_corpus(corpus)

    stated = bool(held_out.bundles or held_out.corpora)
    manifest = _without_duplicates(writer, np.concatenate(train), np.concatenate(valid), stated)
    summary = manifest["summary"]
    summary |= {"readings": dict(tally.readings), "left_out_characters": dict(+tally.left_out)}
    Unknown(summary["unknown_rate"], unknown_characters).require_little("the text")
    if stated and summary["valid_tokens"] >= _ENOUGH_TOKENS:
        Unknown(summary["valid_unknown_rate"], 0).require_little("the held-out text")
    return manifest


def _without_duplicates(
    writer: CorpusWriter, train: np.ndarray, valid: np.ndarray, stated: bool
) -> dict[str, Any]:
    documents, held, endings = writer.distinct(train, valid)
    how, kept = "given", len(documents) + len(held)
    for document, tokens in endings.items():
        documents, ending = cut_ending(writer.split(documents), document, tokens)
        held = np.concatenate([held, ending])
    if not len(held):
        documents, held = hold_out_documents(writer.split(documents))
        how = "ending" if len(documents) == kept else "chosen"
    documents, counts = _without_copies(writer, documents, held, stated)
    require(len(documents) or not len(train), "every document is also held out. --valid must be other text.")
    manifest = writer.finish(documents, held)
    manifest["held_out"] = how
    manifest["summary"] |= counts | {"duplicates": len(train) + len(valid) - kept}
    return manifest


def _without_copies(
    writer: CorpusWriter, documents: np.ndarray, held: np.ndarray, stated: bool
) -> tuple[np.ndarray, dict[str, int]]:
    """The training documents without the held-out text in them, and counts for the summary."""
    train = writer.split(documents)
    parts, count = without(documents, copied_sentences(train, writer.split(held), stated))
    tokens = int(train.lengths().sum())
    copied = tokens - int(writer.split(parts).lengths().sum())
    if not stated and 2 * copied > tokens:
        log.warning(
            "the text repeats itself so much that none of it can be held out. Give other --valid text."
        )
        return documents, {"copied_tokens": 0}
    return parts, {"documents": count, "copied_tokens": copied}


def require_all_shards(corpora: list[Corpus]) -> None:
    shards = {tuple(corpus.manifest["shard"]) for corpus in corpora}
    if missing := sorted({(number, count) for _, count in shards for number in range(count)} - shards):
        shown = ", ".join(f"{number}/{count}" for number, count in missing)
        raise UsageError(
            f"these shards are not among the corpora: {shown}. Prepare them, or join the rest with "
            "`prepare --some-shards`."
        )
