"""Keeping training and dev examples apart. Texts are compared by their tokens, as the model sees them."""

import hashlib
import math
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from bertjax.data.finetuning.examples import Example
from bertjax.errors import require
from bertjax.tokenization.tokenizer import Tokenizer

DEV_SHARE, MAX_DEV_EXAMPLES = 0.1, 5000
_FEWEST_TO_SPARE_ONE = 3
_AT_ONCE = 10_000


def token_keys(texts: Iterable[str], tokenizer: Tokenizer, limit: int | None) -> dict[str, bytes]:
    """For each distinct text, a hash of its tokens, or of the first that many."""
    distinct, keys = list(set(texts)), {}
    for start in range(0, len(distinct), _AT_ONCE):
        some = distinct[start : start + _AT_ONCE]
        for text, ids in zip(some, tokenizer.encode(some), strict=True):
            keys[text] = hashlib.blake2b(array("i", ids[:limit]), digest_size=12).digest()
    return keys


def without_dev(
    training: list[Example], dev: list[Example], tokenizer: Tokenizer, limit: int | None
) -> list[Example]:
    keys = token_keys((text for example in training + dev for text in example.texts), tokenizer, limit)
    held = {tuple(map(keys.get, example.texts)) for example in dev}
    return [example for example in training if tuple(map(keys.get, example.texts)) not in held]


def hold_out(
    examples: list[Example],
    subjects: Sequence[str],
    needs: Callable[[Example], Iterable[Hashable]],
    tokenizer: Tokenizer | None,
    limit: int | None = None,
) -> tuple[list[Example], list[Example]]:
    """Training and dev examples, by a hash of their subjects, so that no subject is on both sides.

    Each label that an example `needs` to have been learnt stays in the training part, and a rare one gets
    a dev example too. Without a tokenizer that is left to chance, and subjects are compared as spelt.
    """
    if tokenizer:
        keys = token_keys(subjects, tokenizer, limit)
        spellings = {key: text for text, key in sorted(keys.items())}
        subjects = [spellings[keys[subject]] for subject in subjects]
    groups: dict[str, list[Example]] = {}
    for example, subject in zip(examples, subjects, strict=True):
        groups.setdefault(subject, []).append(example)
    labels = {
        name: {label for example in group for label in needs(example)} for name, group in groups.items()
    }
    left = Counter(label for needed in labels.values() for label in needed)
    held: set[str] = set()
    room = min(math.ceil(DEV_SHARE * len(examples)), MAX_DEV_EXAMPLES)

    def hold(name: str) -> bool:
        possible = 2 * len(groups[name]) <= len(examples) and all(left[label] > 1 for label in labels[name])
        if possible:
            held.add(name)
            left.subtract(labels[name])
        return possible

    shuffled = sorted(groups, key=lambda subject: hashlib.sha256(subject.encode()).digest())
    for name in shuffled:
        if room > 0 and hold(name):
            room -= len(groups[name])
    # Or a model that never says a rare label would score perfectly.
    unscored = {label for label, count in left.items() if count >= _FEWEST_TO_SPARE_ONE and tokenizer}
    unscored.difference_update(*(labels[name] for name in held))
    for name in shuffled:
        if unscored & labels[name] and hold(name):
            unscored -= labels[name]
    require(held, f"the {len(examples)} training examples are too few to hold some out. Give --dev.")
    pairs = list(zip(examples, subjects, strict=True))
    training = [example for example, subject in pairs if subject not in held]
    return training, [example for example, subject in pairs if subject in held]
