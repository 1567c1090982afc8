"""Joining parts and corpora into a corpus's files."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.data.corpus.parts import Part
from bertjax.data.corpus.prepared import OFFSET, Corpus, Split
from bertjax.tokenization.tokenizer import Tokenizer

_COPIED_SENTENCES = 50_000
_SAMPLE_SENTENCES, _SAMPLE_TOKENS = 3, 40
_new_hash = partial(hashlib.blake2b, digest_size=8)


class CorpusWriter:
    """Appends documents to `tokens.bin` and `sentences.bin` in a local folder, and numbers them."""

    def __init__(self, folder: os.PathLike[str], tokenizer: Tokenizer) -> None:
        self._folder, self._tokenizer = Path(folder), tokenizer
        self._tokens = self._sentences = self._unknown = 0
        self._borders, self._hashes = array("q", [0]), bytearray()
        self._digests: dict[str, Any] = {}
        self._endings: dict[int, int] = {}
        """By a document's hash, the tokens at its end that a joined corpus holds out."""
        self._append("sentences.bin", np.zeros(1, OFFSET))

    def add(self, parts: Iterable[Part]) -> np.ndarray:
        """Returns the numbers of their documents. Empty ones are dropped."""
        first, document = len(self._borders) - 1, _new_hash()
        for tokens, lengths, ends in parts:
            offsets = np.append(0, lengths.cumsum(dtype=np.int64))
            ends = np.unique(ends[self._sentences + ends > self._borders[-1]])
            start, view = 0, tokens.data
            for end in offsets[ends].tolist():
                document.update(view[start:end])
                self._hashes += document.digest()
                start, document = end, _new_hash()
            document.update(view[start:])
            self._borders.extend((self._sentences + ends).tolist())
            self._append("tokens.bin", tokens)
            self._append("sentences.bin", (self._tokens + offsets[1:]).astype(OFFSET))
            self._tokens += len(tokens)
            self._sentences += len(lengths)
            self._unknown += self._count_unknown(tokens)
        return np.arange(first, len(self._borders) - 1)

    def add_corpus(self, corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers of its training documents, and of its held-out ones."""
        first = self._sentences
        train, valid = np.array(corpus.train.documents), np.asarray(corpus.valid.documents)
        cut = np.zeros(len(train), bool)
        if corpus.manifest["held_out"] == "ending":  # Whole again, so that a copy of it is known for one.
            cut = train[:, 1] == valid[0, 0]
        if cut.any():
            train[cut, 1], valid = valid[0, 1], valid[:0]
        self.add(_parts_of(corpus.train, np.concatenate([train, valid])))
        borders = np.array(self._borders)
        trained_on, held = (np.searchsorted(borders, split[:, 0] + first) for split in (train, valid))
        if corpus.manifest["shard"][1] == 1:
            self._endings |= dict.fromkeys(
                self._hashed(trained_on[cut]).tolist(), corpus.summary["valid_tokens"]
            )
        return trained_on, held

    def _hashed(self, documents: np.ndarray) -> np.ndarray:
        return np.frombuffer(self._hashes, np.uint64)[documents]

    def distinct(self, train: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[int, int]]:
        """The sentence ranges of these documents, each text once. One that is in both is held out.

        Then, by their place among the first, the tokens that some must still give up at their ends.
        """
        numbers = np.concatenate([valid, train])
        kept = np.sort(np.unique(self._hashed(numbers), return_index=True)[1])
        borders = np.array(self._borders)
        ranges = np.stack([borders[numbers[kept]], borders[numbers[kept] + 1]], axis=1)
        hashes = self._hashed(numbers[kept[kept >= len(valid)]])
        places = np.flatnonzero(np.isin(hashes, np.array(list(self._endings), np.uint64))).tolist()
        endings = {place: self._endings[int(hashes[place])] for place in places}
        return ranges[kept >= len(valid)], ranges[kept < len(valid)], endings

    def split(self, documents: np.ndarray) -> Split:
        tokens = np.asarray(np.memmap(self._folder / "tokens.bin", self._tokenizer.dtype, "r"))
        return Split(tokens, np.asarray(np.memmap(self._folder / "sentences.bin", OFFSET, "r")), documents)

    def finish(self, train: np.ndarray, valid: np.ndarray) -> dict[str, Any]:
        """Writes the splits, and returns what the manifest says of the corpus."""
        self._append("train.bin", train.astype(OFFSET))
        self._append("valid.bin", valid.astype(OFFSET))
        digests = b"".join(digest.digest() for _, digest in sorted(self._digests.items()))
        held = self.split(valid)
        held_tokens = int(held.lengths().sum())
        held_unknown = sum(self._count_unknown(held.document(n)) for n in range(len(valid)))
        return {
            "fingerprint": hashlib.sha256(self._tokenizer.fingerprint.encode() + digests).hexdigest()[:16],
            "tokenizer": self._tokenizer.fingerprint,
            "bytes": {name: (self._folder / name).stat().st_size for name in sorted(self._digests)},
            "summary": {
                "documents": len(train),
                "sentences": int(np.diff(train).sum()),
                "tokens": int(self.split(train).lengths().sum()),
                "valid_documents": len(valid),
                "valid_tokens": held_tokens,
                "vocab_size": len(self._tokenizer),
                "unknown_rate": self._unknown / self._tokens,
                "valid_unknown_rate": held_unknown / held_tokens,
                "sample": self._sample(self.split(train) if len(train) else held),
            },
        }

    def _append(self, name: str, values: np.ndarray) -> None:
        data = values.tobytes()
        self._digests.setdefault(name, hashlib.sha256()).update(data)
        with open(self._folder / name, "ab") as file:
            file.write(data)

    def _count_unknown(self, tokens: np.ndarray) -> int:
        return int(np.count_nonzero(tokens == self._tokenizer.special_id("unk")))

    def _sample(self, split: Split) -> list[str]:
        """Sentences from the middle, since a text's beginning is often a title."""
        numbers = range(*split.documents[len(split.documents) // 2])
        numbers = numbers[max(len(numbers) - _SAMPLE_SENTENCES, 0) // 2 :][:_SAMPLE_SENTENCES]
        sentences = (split.tokens[split.sentences[n] : split.sentences[n + 1]].tolist() for n in numbers)
        return [
            " ".join(self._tokenizer.vocabulary[token_id] for token_id in ids[:_SAMPLE_TOKENS])
            + (" …" if len(ids) > _SAMPLE_TOKENS else "")
            for ids in sentences
        ]


def _parts_of(split: Split, documents: np.ndarray) -> Iterator[Part]:
    """All its sentences, even those of dropped documents, so that they keep their order and spacing."""
    tokens, sentences = split.tokens, split.sentences
    count = len(sentences) - 1
    borders = np.unique(np.concatenate([documents, [[0, count]]]))
    for first, last in pairwise([*range(0, count, _COPIED_SENTENCES), count]):
        ends = borders[slice(*np.searchsorted(borders, [first, last], "right"))] - first
        yield Part(tokens[sentences[first] : sentences[last]], np.diff(sentences[first : last + 1]), ends)
