"""Which of a step's texts belong together, and which compete."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from bertjax.data.finetuning.dev_split import token_keys
from bertjax.data.finetuning.units import Placement
from bertjax.rounding import divide_up
from bertjax.tokenization.tokenizer import Tokenizer

Prompted = tuple[str, str]
"""A prompt, and the text that follows it."""


class Links(NamedTuple):
    """A step's pairs, dealt out to its rows. A text is named by its slot, counted through all the rows."""

    query: Int[np.ndarray, "rows pairs"]
    passage: Int[np.ndarray, "rows pairs"]
    score: Float[np.ndarray, "rows pairs"] | None
    rivals: UInt8[np.ndarray, "rows pairs slots/8"] | None
    """If there is no score: a bit for each slot, which is set if it holds a wrong passage for the query."""


class Matches:
    """Training pairs, by the numbers of their distinct texts. Texts with the same tokens are one."""

    def __init__(
        self,
        members: Sequence[Sequence[Prompted]],
        scores: Sequence[float] | None,
        tokenizer: Tokenizer,
        limit: int,
    ) -> None:
        """A pair's `members` are its query, its passage and any wrong ones. Each is cut at `limit` tokens."""
        from scipy import sparse

        keys = token_keys((text for own in members for _, text in own), tokenizer, limit)
        spellings = {(prompt, keys[text]): (prompt, text) for own in members for prompt, text in own}
        numbers = {known: number for number, known in enumerate(sorted(spellings))}
        self.texts = [spellings[known] for known in numbers]
        self.members = np.full((len(members), max(map(len, members))), len(numbers), np.int32)
        """A row for each pair, filled up with the number after the last text's."""
        for row, own in zip(self.members, members, strict=True):
            row[: len(own)] = [numbers[prompt, keys[text]] for prompt, text in own]
        self._scores = None if scores is None else np.array(scores, np.float32)

        # Under any prompt, a text is no wrong passage for itself, nor for one that it is paired with.
        self._meanings = np.unique([key for _, key in numbers], return_inverse=True)[1]
        queries, passages = self._meanings[self.members[:, :2]].T
        cells = np.hstack([(queries, passages), (passages, queries), (queries, queries)])
        self._related = sparse.csr_array((np.ones(cells.shape[1], bool), tuple(cells)), (len(numbers),) * 2)

    def links(self, pairs: np.ndarray, placement: Placement, most: int) -> tuple[Links, np.ndarray]:
        """For a step with these `pairs`, of which no step has over `most`, and the weight of each link."""
        rows, _, slots = placement.shape
        slot_of = {
            text: row * slots + n for row, own in enumerate(placement.rows) for n, text in enumerate(own)
        }

        def slots_of(texts: np.ndarray) -> np.ndarray:
            return np.array([slot_of[text] for text in texts.tolist()], np.int32)

        def dealt(values: np.ndarray) -> Any:
            table = np.zeros((rows * divide_up(most, rows), *values.shape[1:]), values.dtype)
            table[: len(values)] = values
            return table.reshape(rows, -1, *values.shape[1:])

        members, weights = self.members[pairs], dealt(np.ones(len(pairs), np.float32))
        queries, passages = dealt(slots_of(members[:, 0])), dealt(slots_of(members[:, 1]))
        if self._scores is not None:
            return Links(queries, passages, dealt(self._scores[pairs]), None), weights
        candidates = np.setdiff1d(members[:, 1:], len(self.texts))
        related = self._related[self._meanings[members[:, 0]]][:, self._meanings[candidates]]
        rivals = np.zeros((len(pairs), rows * slots), bool)
        rivals[:, slots_of(candidates)] = ~related.toarray()
        return Links(queries, passages, None, dealt(np.packbits(rivals, axis=1))), weights
