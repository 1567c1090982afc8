"""Labels as people write them: class names in any letter case, and numbers with a point or a comma."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.examples import Example
from bertjax.data.tables.annotations import NoGoldLabel
from bertjax.data.tables.cells import Declared, unpacked
from bertjax.errors import UsageError, require
from bertjax.messages import first_few, log

MAX_CLASSES = 20_000
_WHOLE = re.compile(r"(-?\d+)(\.0+|,00?)")
_JOINT = re.compile(r"[,;|]")
_HASH = re.compile(r"(?<=\w)#(?=\w)")
"""Between several labels in one cell. doccano uses the hash."""
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
NO_AND_YES = ("0", "1"), ("false", "true"), ("no", "yes"), ("irrelevant", "relevant"), ("-1", "1")


def folded(name: str) -> str:
    """Equal for names that differ only in letter case, or in how their accents are encoded."""
    return name.casefold() if name.isascii() else unicodedata.normalize("NFC", name.casefold())


def listed_labels(cell: Any) -> list[Any] | None:
    """The labels in a cell that lists them, as a list or as Label Studio's dict."""
    cell = unpacked(cell)
    cell = cell.get("choices") if isinstance(cell, Mapping) else cell
    return list(cell) if isinstance(cell, list | tuple) else None


def label_text(cell: Any) -> str:
    if not isinstance(cell, str):
        if (listed := listed_labels(cell)) == []:
            raise NoGoldLabel
        require(
            len(listed or ()) < 2,
            f"the label should be one name or number, not {cell!r:.60}. For several, use --task multilabel.",
        )
        cell = listed[0] if listed else unpacked(cell)
    if not isinstance(cell, str | Number):
        raise UsageError(f"the label should be one name or number, not {cell!r:.60}.")
    return cell if isinstance(cell, Declared) else str(cell).strip()


def label_parts(cell: Any) -> list[str]:
    """The labels in a list, or in a string that joins them."""
    listed = listed_labels(cell)
    if listed is None:
        listed = (_JOINT if _JOINT.search(cell) else _HASH).split(cell) if type(cell) is str else [cell]
    return [name for name in map(class_name, listed) if name]


def joined_label(labels: Collection[str]) -> str | None:
    """One that lists several classes, as opposed to a name with a comma in it."""
    alone = set(map(folded, labels))
    orders: dict[frozenset[str], list[str]] = {}
    for label in sorted(labels):
        parts = [folded(part) for part in label_parts(str(label))]
        other_order = orders.setdefault(frozenset(parts), parts) != parts
        if len(parts) > 1 and (listed_labels(label) or other_order or alone.issuperset(parts)):
            return label
    return None


def marks_of_no_gold(labels: Collection[str]) -> set[str]:
    """Among a training set's labels, those by which public sets say that annotators did not agree."""
    others = set(labels) - {"-", "-1"}
    marks = {"-"} if len(others) > 1 and "+" not in others else set()
    # -1, 0 and 1 are a scale. So is whatever has other gaps or signs.
    return marks | ({"-1"} if len(others) > 2 and others == set(map(str, range(len(others)))) else set())


def class_name(cell: Any) -> str:
    """The same for 1, 1.0 and " 1", since saving a table turns one into another."""
    name = label_text(cell)
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else name


def class_names(labels: Iterable[str]) -> tuple[str, ...]:
    """Each once, in its commonest spelling. Of two, the second is the positive one."""
    spellings: dict[str, str] = {}
    for name, _ in sorted(Counter(labels).items(), key=lambda counted: (-counted[1], counted[0])):
        usual = spellings.setdefault(folded(name), name)
        if unicodedata.normalize("NFC", usual) != unicodedata.normalize("NFC", name):
            log.info('The label "%s" is read as "%s".', name, usual)
    require(
        len(spellings) <= MAX_CLASSES,
        f"there are {len(spellings):,} labels, and the limit is {MAX_CLASSES:,}.",
    )

    def order(name: str) -> tuple[float, str, bool]:
        if isinstance(given := spellings[name], Declared):
            return given.number, name, True
        plain = re.sub(r"^no[nt][ _-]", "", name)
        return int(name) if re.fullmatch(r"-?\d{1,18}", name) else math.inf, plain, plain == name

    return tuple(str(spellings[spelling]) for spelling in sorted(spellings, key=order))


class Numbering:
    """From a label's name to its place among a model's."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        # transformers calls the classes LABEL_0, LABEL_1... when it is given only their numbers.
        loose = {folded(name).removeprefix("label_"): number for number, name in enumerate(names)}
        self._numbers = loose | {name: number for number, name in enumerate(names)}

    def get(self, name: str) -> int | None:
        found = self._numbers.get(name, self._numbers.get(folded(name).removeprefix("label_")))
        return self._numbers.get(str(name.number)) if found is None and isinstance(name, Declared) else found

    def of(self, name: str, example: Example) -> int:
        number = self.get(name)
        if number is None:
            known = first_few(self.names)
            raise UsageError(f'{example.place}: the label "{name}" is not among those trained on ({known}).')
        return number


def with_numbers(examples: list[Example], bad: BadRows) -> list[Example]:
    """Their labels, which are strings, as floats. The whole column decides what a comma means."""
    examples = [example._replace(label=unicodedata.normalize("NFKC", example.label)) for example in examples]
    commas = [
        example
        for example in examples
        if "," in example.label and not re.search(r"[^-+\u2212\d\s.,eE]", example.label)
    ]
    decimal = not all(_THOUSANDS.fullmatch(comma.label) for comma in commas)
    points = any("." in example.label for example in examples)
    if commas and (
        points if decimal else not points and all(comma.label.count(",") == 1 for comma in commas)
    ):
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

    return bad.sifted(examples, lambda example: example._replace(label=number(example)))
