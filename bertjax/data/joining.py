"""Which documents a corpus trains on and which it holds out, from all its parts and any other corpora."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from bertjax.data.bundles import Bundle
from bertjax.data.corpus import Corpus
from bertjax.data.holdout import cut_ending, hold_out
from bertjax.data.parts import Parts
from bertjax.data.source import no_text
from bertjax.data.writer import CorpusWriter
from bertjax.errors import UsageError, require


class Given(NamedTuple):
    """What was given to train on, or to hold out."""

    bundles: list[Bundle]
    corpora: list[Corpus]


def join(
    writer: CorpusWriter, parts: Parts, training: Given, held_out: Given, shard: str | None
) -> dict[str, Any]:
    """Writes the corpus's arrays, and returns what its manifest says of them."""
    readings = +Counter(corpus=len(training.corpora + held_out.corpora))
    train, valid = ([writer.add(parts.read(each.bundles, readings))] for each in (training, held_out))
    require(len(train[0]) or not shard, f"shard {shard} has no text. Use fewer shards.")
    for given, (numbers,) in (training, train), (held_out, valid):
        if given.bundles and not len(numbers):
            raise no_text([share.source for each in given.bundles for share in each.shares])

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

    manifest = _without_duplicates(writer, np.concatenate(train), np.concatenate(valid))
    manifest["summary"]["readings"] = dict(readings)
    return manifest


def _without_duplicates(writer: CorpusWriter, train: np.ndarray, valid: np.ndarray) -> dict[str, Any]:
    documents, held, endings = writer.distinct(train, valid)
    require(len(documents) or not len(train), "every document is also held out. --valid must be other text.")
    how, kept = "given", len(documents) + len(held)
    for document, tokens in endings.items():
        documents, ending = cut_ending(writer.split(documents), document, tokens)
        held = np.concatenate([held, ending])
    if not len(held):
        documents, held = hold_out(writer.split(documents))
        how = "ending" if len(documents) == kept else "chosen"
    manifest = writer.finish(documents, held)
    manifest["held_out"], manifest["summary"]["duplicates"] = how, len(train) + len(valid) - kept
    return manifest


def require_all_shards(corpora: list[Corpus]) -> None:
    shards = {tuple(each.manifest["shard"]) for each in corpora}
    if missing := sorted({(number, count) for _, count in shards for number in range(count)} - shards):
        shown = ", ".join(f"{number}/{count}" for number, count in missing)
        raise UsageError(
            f"these shards are not among the corpora: {shown}. Prepare them, or join the rest with "
            "`prepare --some-shards`."
        )
