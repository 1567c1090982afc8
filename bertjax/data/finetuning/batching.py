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
    """A training run's steps, all of one shape. An epoch holds each unit once.

    The plan does not depend on the devices, because dropout's bits follow from a token's row and position.
    """

    def __init__(self, units: Sequence[Unit], batch_size: int, epochs: int, seed: int, width: int) -> None:
        """`width` is the model's. It says how much attention over longer rows costs beside the rest."""
        self._none, self._seed = len(units), seed
        self._tokens, self._slots = _sizes(units).T
        self.per_epoch = divide_up(len(units), batch_size)
        self._batch_size = divide_up(len(units), self.per_epoch)
        first = self._batches(0)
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
            self._extent(self._batches(epoch) if epoch else first, self._rows) for epoch in range(epochs)
        ]
        length, slots = np.max(extents, 0)
        self.shape = Shape(self._rows, int(length), int(slots))
        self._epoch = lru_cache(1)(self._plan)

    def placement(self, step: int) -> Placement:
        numbers, rows = (plan[step % self.per_epoch] for plan in self._epoch(step // self.per_epoch))
        real = numbers != self._none
        return Placement(self.shape, [numbers[real & (rows == row)].tolist() for row in range(self._rows)])

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        batches = self._batches(epoch)
        return batches, self._assign(batches, self._rows)

    def _batches(self, epoch: int) -> np.ndarray:
        """[steps, batch]: random batches, with members swapped until all hold about as many tokens."""
        order = np.argsort(hash_of(hash_of(self._seed, epoch), np.arange(self._none)))
        rounds = np.full((self._batch_size, self.per_epoch), self._none)
        rounds.flat[: len(order)] = order
        totals = self._tokens[rounds].sum(0)
        # The rearrangement algorithm: the lightest step gets each round's longest unit.
        for members in [*rounds] * 2:
            totals -= self._tokens[members]
            members[np.argsort(totals, kind="stable")] = members[
                np.argsort(-self._tokens[members], kind="stable")
            ]
            totals += self._tokens[members]
        batches = rounds.T
        return np.take_along_axis(batches, np.argsort(-self._tokens[batches], 1, kind="stable"), 1)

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
