"""Settings that are checked when they are built."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from bertjax.errors import UsageError, require


def _fits(value: Any, kind: Any) -> bool:
    # Not typeguard: it takes NaN for a number and a string for a list, and refuses JSON's list for a tuple.
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return value in arguments
    if origin in (Union, UnionType):
        return any(_fits(value, argument) for argument in arguments)
    if origin in (tuple, Sequence):
        if not isinstance(value, tuple | list):
            return False
        kinds = arguments[:1] * len(value) if _any_length(kind) else arguments
        return len(value) == len(kinds) and all(map(_fits, value, kinds))
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, kind)


def _any_length(kind: Any) -> bool:
    return get_origin(kind) is Sequence or ... in get_args(kind)


def _describe(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin in (tuple, Sequence):
        return f"a list, each {_describe(arguments[0])}" if _any_length(kind) else f"{len(arguments)} numbers"
    if origin is not None:
        return _describe(arguments[0])
    return {int: "a whole number", float: "a finite number", bool: "True or False", str: "a string"}[kind]


@dataclass(frozen=True)
class Settings:
    """Checks each field against its annotation, since Python callers and JSON files pass anything."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if hasattr(value, "tolist"):  # A NumPy number, as from a sweep.
                value = value.tolist()
            if not _fits(value, field.type):
                raise UsageError(f"{field.name} must be {_describe(field.type)}, not {value!r}.")
            object.__setattr__(self, field.name, tuple(value) if isinstance(value, list) else value)
        self._check()

    @classmethod
    def given(cls, values: dict[str, Any]) -> Self:
        """From a caller's keywords, among which a misspelt one gets a useful message."""
        cls.require_names(values)
        return cls(**values)

    @classmethod
    def require_names(cls, values: Mapping[str, Any]) -> None:
        names = [field.name for field in fields(cls)]
        for name in values.keys() - names:
            close = difflib.get_close_matches(name, names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(names)}."
            raise UsageError(f"there is no setting {name}. {hint}")

    def changed(self, *names: str) -> list[str]:
        """Those of the names that are its fields and do not have their defaults."""
        return [
            field.name
            for field in fields(self)
            if field.name in names and getattr(self, field.name) != field.default
        ]

    def _check(self) -> None:
        """Rules beyond the types."""

    def _within(self, names: str, low: float, high: float = math.inf) -> None:
        bounds = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
        for name in names.split():
            value = getattr(self, name)
            require(value is None or low <= value <= high, f"{name} must be {bounds}, not {value}.")


def as_flags(names: list[str]) -> str:
    return ", ".join("--" + name.replace("_", "-") for name in names)
