"""Choosing the documents to hold out."""

import numpy as np

from bertjax.data.corpus import Split
from bertjax.data.hashing import hash_of
from bertjax.errors import require
from bertjax.messages import log

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_TOKENS = 500_000


def hold_out(everything: Split) -> tuple[np.ndarray, np.ndarray]:
    """The documents to train on and those to hold out."""
    documents, lengths = everything.documents, everything.lengths()
    wanted = min(HELD_OUT_SHARE * lengths.sum(), MAX_HELD_OUT_TOKENS)
    shuffled = np.argsort(hash_of(0, np.arange(len(documents))))
    small, large = shuffled[lengths[shuffled] <= wanted], np.flatnonzero(lengths > wanted)
    chosen = small[lengths[small].cumsum() <= wanted]
    # A few scraps beside some books, such as a README, would give scores that mean nothing.
    if lengths[small].sum() < wanted / 4:
        if len(large) == 1:
            return _hold_out_ending(everything, large[0], int(wanted))
        chosen = large[lengths[large].argmin(0, keepdims=True)]
    if (share := lengths[chosen].sum() / lengths.sum()) > 0.2:
        log.warning(
            "one whole document is held out, and it is %.0f%% of the text. To train on all of it, "
            "give --valid, or make smaller documents with --documents block.",
            100 * share,
        )
    return np.delete(documents, chosen, axis=0), documents[np.sort(chosen)]


def _hold_out_ending(everything: Split, document: int, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    first, end = everything.documents[document]
    require(end - first > 1, "the text is one sentence, which is too little to train on and hold out.")
    cut = np.clip(
        np.searchsorted(everything.sentences, everything.sentences[end] - tokens), first + 1, end - 1
    )
    log.info("The text is wholly or nearly one document, so its end is held out.")
    train = everything.documents.copy()
    train[document, 1] = cut
    return train, np.array([[cut, end]])
