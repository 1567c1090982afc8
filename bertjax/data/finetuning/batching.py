"""Which units share a batch and a row. Both plans waste little room, and need few shapes to be compiled."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from bertjax.data.finetuning.units import Placement, Shape, Unit
from bertjax.data.hashing import hash_of
from bertjax.rounding import divide_up, next_power, round_up

_SHORTEST_ROW = 32
_WORTH_COMPILING = 2**20
"""Pairs of tokens in attention that shorter rows must save."""


def _sizes(units: Sequence[Unit]) -> np.ndarray:
    """Each unit's tokens and slots, then zeros for the number that stands for no unit."""
    return np.array([*((len(unit.token_ids), len(unit.positions)) for unit in units), (0, 0)])


class Epochs:
    """A training run's steps, all of one shape. An epoch holds each example once.

    The plan does not depend on the devices, because dropout's bits follow from a token's row and position.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        batch_size: int,
        epochs: int,
        seed: int,
        width: int,
        members: np.ndarray | None = None,
    ) -> None:
        """`width` is the model's. It says how much attention over longer rows costs beside the rest.

        Each unit is an example, unless `members` has a row of units for each, filled up with their count.
        """
        self._none, self._seed = len(units), seed
        self._tokens, self._slots = _sizes(units).T
        members = np.arange(len(units))[:, None] if members is None else members
        self._examples = len(members)
        self._members = np.pad(members, [(0, 1), (0, 0)], constant_values=self._none)
        self.per_epoch = divide_up(self._examples, batch_size)
        self.batch_size = divide_up(self._examples, self.per_epoch)
        first = self._units_of(self._draw(0))
        totals = self._tokens[first].sum(1)
        # Rows about as long as the longest unit are the cheapest. Multiples divide well among devices.
        guess = totals.max() / self._tokens.max()
        options = [
            n for n in (*range(1, 8), *range(8, 32, 4), *range(32, int(2 * guess) + 1, 8)) if n <= 2 * guess
        ]
        heaviest = first[np.argsort(-totals)[:200]]

        def cost(rows: int) -> float:
            length = self._extent(heaviest, rows)[0]
            return rows * length * (1 + length / (2 * width))

        self._rows = min(sorted(options, key=lambda rows: abs(rows - guess))[:12], key=cost)
        extents = [
            self._extent(self._units_of(self._draw(epoch)) if epoch else first, self._rows)
            for epoch in range(epochs)
        ]
        length, slots = np.max(extents, 0)
        self.shape = Shape(self._rows, int(length), int(slots))
        self._epoch = lru_cache(1)(self._plan)

    def placement(self, step: int) -> Placement:
        _, numbers, rows = (plan[step % self.per_epoch] for plan in self._epoch(step // self.per_epoch))
        real = numbers != self._none
        return Placement(self.shape, [numbers[real & (rows == row)].tolist() for row in range(self._rows)])

    def examples(self, step: int) -> np.ndarray:
        numbers = self._epoch(step // self.per_epoch)[0][step % self.per_epoch]
        return numbers[numbers != self._examples]

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        examples = self._draw(epoch)
        batches = self._units_of(examples)
        return examples, batches, self._assign(batches, self._rows)

    def _draw(self, epoch: int) -> np.ndarray:
        """[steps, examples]: random batches, with examples swapped until all hold about as many tokens."""
        order = np.argsort(hash_of(hash_of(self._seed, epoch), np.arange(self._examples)))
        rounds = np.full((self.batch_size, self.per_epoch), self._examples)
        rounds.flat[: len(order)] = order
        tokens = self._tokens[self._members].sum(1)
        totals = tokens[rounds].sum(0)
        # The rearrangement algorithm: the lightest step gets each round's longest example.
        for drawn in [*rounds] * 2:
            totals -= tokens[drawn]
            drawn[np.argsort(totals, kind="stable")] = drawn[np.argsort(-tokens[drawn], kind="stable")]
            totals += tokens[drawn]
        return rounds.T

    def _units_of(self, examples: np.ndarray) -> np.ndarray:
        """[steps, units], longest first. A step has each only once."""
        batches = self._members[examples].reshape(len(examples), -1)
        order = np.argsort(batches, 1, kind="stable")
        steps, places = np.nonzero(np.diff(np.take_along_axis(batches, order, 1)) == 0)
        batches[steps, order[steps, places + 1]] = self._none
        batches = np.take_along_axis(batches, np.argsort(-self._tokens[batches], 1, kind="stable"), 1)
        return batches[:, : (batches != self._none).sum(1).max()]

    def _assign(self, batches: np.ndarray, rows: int) -> np.ndarray:
        """Each unit's row: longest first, into the row that is emptiest."""
        steps, filled = np.arange(len(batches)), np.zeros((len(batches), rows), int)
        assigned = np.empty_like(batches)
        for place, tokens in enumerate(self._tokens[batches].T):
            assigned[:, place] = filled.argmin(1)
            filled[steps, assigned[:, place]] += tokens
        return assigned

    def _extent(self, batches: np.ndarray, rows: int) -> tuple[int, int]:
        """The most tokens and slots in any row."""
        cells = (self._assign(batches, rows) + rows * np.arange(len(batches))[:, None]).ravel()
        tokens, slots = (
            np.bincount(cells, sizes[batches].ravel()).max() for sizes in (self._tokens, self._slots)
        )
        return round_up(int(tokens), 8), max(int(slots), 1)


def fill_batches(
    units: Sequence[Unit], tokens: int, rows: int | None, every_token: bool
) -> Iterator[Placement]:
    """Batches to predict on, of `rows` rows or about `tokens` tokens. Row lengths are powers of two.

    `every_token` says whether the head may read them all, and not just each sequence's first.
    """
    sizes = _sizes(units)[:-1]
    order = np.argsort(sizes[:, 0], kind="stable")
    waiting, lengths, slots = order.tolist(), sizes[order, 0].tolist(), sizes[:, 1].tolist()
    most, left, length, first = max(slots, default=0), sum(lengths), 0, True
    while waiting:
        needed = max(_SHORTEST_ROW, next_power(lengths[-1], base=2))
        length = needed if first or left * (length - needed) > _WORTH_COMPILING else length
        shape = Shape(
            rows or max(tokens // length, 1), length, length if every_token else max(length // 8, most)
        )
        placed: list[list[int]] = []
        while waiting and len(placed) < shape.rows:
            row, room, free = [], shape.length, shape.slots
            while (index := bisect_right(lengths, room) - 1) >= 0 and slots[waiting[index]] <= free:
                row.append(waiting.pop(index))
                room, free = room - lengths.pop(index), free - slots[row[-1]]
            placed.append(row)
            left -= shape.length - room
        if first and not waiting:  # A call with a few texts should not cost a whole batch.
            shape = shape._replace(rows=min(shape.rows, next_power(len(placed), base=4)))
        first = False
        yield Placement(shape, placed)
