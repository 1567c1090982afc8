"""Choosing the documents to hold out."""

import numpy as np

from bertjax.data.corpus.prepared import Split
from bertjax.data.hashing import hash_of
from bertjax.errors import require
from bertjax.messages import log

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_TOKENS = 500_000
_LARGEST_SHARE = 0.2


def hold_out_documents(everything: Split) -> tuple[np.ndarray, np.ndarray]:
    """The documents to train on and those to hold out."""
    documents, lengths = everything.documents, everything.lengths()
    wanted = min(HELD_OUT_SHARE * lengths.sum(), MAX_HELD_OUT_TOKENS)
    shuffled = np.argsort(hash_of(0, np.arange(len(documents))))
    small, large = shuffled[lengths[shuffled] <= wanted], np.flatnonzero(lengths > wanted)
    chosen = small[lengths[small].cumsum() <= wanted]
    # A few scraps beside some books, such as a README, would give scores that mean nothing.
    if lengths[small].sum() < wanted / 4:
        chosen, longest = large[lengths[large].argmin(0, keepdims=True)], lengths.argmax()
        too_much = lengths[chosen[0]] > _LARGEST_SHARE * lengths.sum()
        if len(large) == 1 or (too_much and np.diff(documents[longest]) > 1):
            log.info("The text is mostly one document or a few, so the end of the longest is held out.")
            return cut_ending(everything, int(longest), int(wanted))
    return np.delete(documents, chosen, axis=0), documents[np.sort(chosen)]


def cut_ending(everything: Split, document: int, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The documents without about that many tokens at the end of one, and those as a document."""
    first, end = everything.documents[document]
    require(end - first > 1, "the text is one sentence, which is too little to train on and hold out.")
    cut = np.clip(
        np.searchsorted(everything.sentences, everything.sentences[end] - tokens), first + 1, end - 1
    )
    train = everything.documents.copy()
    train[document, 1] = cut
    return train, np.array([[cut, end]])
