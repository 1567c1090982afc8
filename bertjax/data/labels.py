"""Labels as people write them: class names in any letter case, and numbers with a point or a comma."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any, Self

from bertjax.data.examples import Example, unpacked
from bertjax.errors import UsageError, require
from bertjax.messages import log

MAX_CLASSES = 20_000
_WHOLE = re.compile(r"(-?\d+)(\.0+|,00?)")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


class Declared(str):
    """A class's name, from a dataset that also gives it a number."""

    number: int

    def __new__(cls, name: str, number: int) -> Self:
        self = super().__new__(cls, name)
        self.number = number
        return self


def declared(names: Iterable[str]) -> list[Declared]:
    return [Declared(each, number) for number, each in enumerate(names)]


def named(value: Any, names: list[Declared]) -> Any:
    """A class's number, or a list of them, by name."""
    if isinstance(value, list):
        return [named(each, names) for each in value]
    return names[value] if value in range(len(names)) else None  # -1 marks a missing label.


def label_text(cell: Any) -> str:
    cell = cell if isinstance(cell, str) else unpacked(cell)
    if not isinstance(cell, str | Number):
        raise UsageError(f"the label should be one name or number, not {cell!r:.60}.")
    return cell if isinstance(cell, Declared) else str(cell).strip()


def class_name(cell: Any) -> str:
    """The same for 1, 1.0 and " 1", since saving a table turns one into another."""
    name = label_text(cell)
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else name


def class_names(labels: Iterable[str]) -> tuple[str, ...]:
    """Each once, in its commonest spelling. Of two, the second is the positive one."""
    spellings: dict[str, str] = {}
    for name, _ in sorted(Counter(labels).items(), key=lambda each: (-each[1], each[0])):
        if spellings.setdefault(name.casefold(), name) != name:
            log.warning('the label "%s" is read as "%s".', name, spellings[name.casefold()])
    require(
        len(spellings) <= MAX_CLASSES,
        f"there are {len(spellings):,} labels, and the limit is {MAX_CLASSES:,}.",
    )

    def order(name: str) -> tuple[float, str, bool]:
        if isinstance(given := spellings[name], Declared):
            return given.number, name, True
        plain = re.sub(r"^no[nt][ _-]", "", name)
        return int(name) if re.fullmatch(r"-?\d{1,18}", name) else math.inf, plain, plain == name

    return tuple(str(spellings[each]) for each in sorted(spellings, key=order))


class Numbering:
    """From a label's name to its place among a model's."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        # transformers calls the classes LABEL_0, LABEL_1... when it is given only their numbers.
        loose = {name.casefold().removeprefix("label_"): number for number, name in enumerate(names)}
        self._numbers = loose | {name: number for number, name in enumerate(names)}

    def get(self, name: str) -> int | None:
        found = self._numbers.get(name, self._numbers.get(name.casefold().removeprefix("label_")))
        return self._numbers.get(str(name.number)) if found is None and isinstance(name, Declared) else found

    def of(self, name: str, example: Example) -> int:
        number = self.get(name)
        if number is None:
            known = ", ".join(self.names[:20]) + ", ..." * (len(self.names) > 20)
            raise UsageError(f'{example.place}: the label "{name}" is not among those trained on ({known}).')
        return number


def with_numbers(examples: list[Example]) -> list[Example]:
    """Their labels, which are strings, as floats. The whole column decides what a comma means."""
    examples = [each._replace(label=unicodedata.normalize("NFKC", each.label)) for each in examples]
    commas = [
        each for each in examples if "," in each.label and not re.search(r"[^-+\u2212\d\s.,eE]", each.label)
    ]
    decimal = not all(_THOUSANDS.fullmatch(each.label) for each in commas)
    points = any("." in each.label for each in examples)
    if commas and (points if decimal else not points and all(each.label.count(",") == 1 for each in commas)):
        raise UsageError(
            f'{commas[0].place}: the comma in "{commas[0].label}" may mark decimals or thousands. '
            "Save the numbers with a decimal point and nothing between the thousands."
        )

    def number(example: Example) -> float:
        try:
            value = float(example.label.replace(",", "." if decimal else "").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not abs(value) < 1e30:
            raise UsageError(f'{example.place}: the label "{example.label[:60]}" is not a finite number.')
        return value

    return [each._replace(label=number(each)) for each in examples]
