"""A field is described once, by the string below it. That serves `help()`, `--help` and an editor."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterable
from functools import cache
from itertools import pairwise


@cache
def _described_in(module: str) -> dict[tuple[str, str], str]:
    """By class and field."""
    classes = ast.parse(inspect.getsource(sys.modules[module])).body
    return {
        (node.name, ast.unparse(field.target)): ast.literal_eval(below.value)
        for node in classes
        if isinstance(node, ast.ClassDef)
        for field, below in pairwise(node.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def description(kind: type, name: str) -> str:
    owners = (owner for owner in kind.__mro__ if name in inspect.get_annotations(owner))
    return next(filter(None, (_described_in(o.__module__).get((o.__name__, name)) for o in owners)), "")


def with_arguments(doc: str | None, kind: type, names: Iterable[str]) -> str:
    """The docstring, and then what each of those fields means."""
    lines = (
        textwrap.fill(
            f"{name}: {description(kind, name)}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name in names
    )
    return "\n".join([inspect.cleandoc(doc or ""), "", "Args:", *lines])


def documented[Class: type](kind: Class) -> Class:
    """For a dataclass."""
    kind.__doc__ = with_arguments(kind.__doc__, kind, inspect.signature(kind).parameters)
    return kind
