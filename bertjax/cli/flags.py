"""The commands as tyro takes them: a flag for each setting, and help with an example."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, make_dataclass
from types import FunctionType
from typing import Annotated, Any

import tyro

from bertjax.cli.commands import EXAMPLES

# A setting that is left open says in its own words what then happens.
_HINT = tyro.conf.arg(help_behavior_hint=lambda x: "" if x in ("None", "False", "") else f"(default: {x})")


def _flags(kind: Any) -> Any:
    """For a class of settings, one in which each is None or False unless the user states it."""
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return Annotated[kind, _HINT]
    flags: list[tuple[str, Any, Any]] = []
    for each in fields(kind):
        if each.type not in (bool, bool | None):
            flags.append((each.name, Annotated[each.type | None, _hint(each.default)], None))  # type: ignore[operator]
            continue
        flags.append((each.name, Annotated[bool, _HINT], False))
        if each.default is None:
            opposite = tyro.conf.arg(help=f"The opposite of --{each.name}.")
            flags.append((f"no_{each.name}", Annotated[bool, _HINT, opposite], False))
    unchecked = {"__post_init__": lambda _: None}  # The workflow checks them.
    stated = make_dataclass("Flags", flags, bases=(kind,), namespace=unchecked, frozen=True)
    return Annotated[stated, tyro.conf.arg(name="")]


def _hint(default: Any) -> Any:
    shown = " ".join(map(str, default)) if isinstance(default, tuple) else "" if default is None else default
    return tyro.conf.arg(help_behavior_hint=f"(default: {shown})" * (shown != ""))


def _described(function: Any, example: str) -> Callable[..., None]:
    copy = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__annotations__ = {name: _flags(each) for name, each in function.__annotations__.items()}
    summary, _, rest = inspect.cleandoc(function.__doc__).partition("\n")
    copy.__doc__ = f"{summary}\n\n{example}\n{rest}"
    return copy


def commands(arguments: Sequence[str]) -> dict[str, Callable[..., None]]:
    """By name. Only the one that is asked for gets its flags and example."""
    found = {}
    for function, example in EXAMPLES.items():
        name = example.split()[0]
        asked = name in arguments[:1]
        found[name] = _described(function, f"Example: bertjax {example}") if asked else function
    return found
