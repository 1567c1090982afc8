"""A command's arguments from its flags: one for each setting, in groups, under help with an example."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields, make_dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import tyro

from bertjax.config.documentation import description
from bertjax.config.keywords import Stated
from bertjax.config.validation import Settings

_STYLE = tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes
_JSON = (
    "json",
    Annotated[bool, tyro.conf.arg(help="Print the result as one JSON object.", help_behavior_hint="")],
    False,
)
_IMPORT_HELP = "A Python module or file that registers your own tasks, objectives or activations."
_IMPORT = (
    "modules",
    Annotated[
        tuple[str, ...],
        tyro.conf.UseAppendAction,
        tyro.conf.arg(name="import", metavar="MODULE", help=_IMPORT_HELP, help_behavior_hint="(repeatable)"),
    ],
    (),
)
Flag = tuple[str, Any, Any]
"""Its name, its type and its default."""


class Parsed(NamedTuple):
    run: Callable[[], None]
    modules: tuple[str, ...]
    """To import first."""


def parse(command: Callable[..., None], example: str, arguments: Sequence[str]) -> Parsed:
    """`command` may take `json`, and `stated`, which is annotated with its class of settings."""
    own = dict(inspect.signature(command).parameters)
    settings, json = own.pop("stated", None), own.pop("json", None)
    groups = _groups(settings.annotation.__metadata__[0]) if settings else {}
    groups["command"] = [_JSON, _IMPORT] if json else [_IMPORT]
    parameters = [
        p.replace(
            annotation=Annotated[p.annotation, _hint(None if p.kind is p.POSITIONAL_ONLY else p.default)]
        )
        for p in own.values()
    ]
    parameters += [_keyword(*flag) for flag in groups.pop("", [])]
    for title, flags in groups.items():
        parameters.append(
            _keyword(title.replace(" ", "_"), make_dataclass("Group", flags), inspect.Parameter.empty)
        )

    def collect(*positional: Any, **named: Any) -> Parsed:
        for title in groups:
            named |= vars(named.pop(title.replace(" ", "_")))
        modules = named.pop("modules")
        flags = {name: named.pop(name) for name in list(named) if name not in (*own, "json")}
        return Parsed(
            partial(command, *positional, **named, **({"stated": _stated(flags)} if settings else {})),
            modules,
        )

    summary, _, rest = inspect.cleandoc(command.__doc__ or "").partition("\n")
    collect.__doc__ = f"{summary}\n\nExample: bertjax {example}\n{rest}"
    collect.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(collect)["__signature__"] = inspect.Signature(parameters)
    return tyro.cli(collect, prog=f"bertjax {example.split()[0]}", args=arguments, config=_STYLE)


def _keyword(name: str, kind: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _groups(settings: type[Settings]) -> dict[str, list[Flag]]:
    """By the `group` of the class that declares each. A flag is None or False unless the user gives it."""
    groups: dict[str, list[Flag]] = {}
    for setting in fields(settings):
        owner = next(kind for kind in settings.__mro__ if setting.name in inspect.get_annotations(kind))
        flags = groups.setdefault(vars(owner).get("group", ""), [])
        described = _hint(setting.default), tyro.conf.arg(help=description(settings, setting.name))
        kind: Any = setting.type
        if kind not in (bool, bool | None):
            flags.append((setting.name, Annotated[kind | None, *described], None))
            continue
        flags.append((setting.name, Annotated[bool, *described], False))
        if setting.default is None:
            opposite = tyro.conf.arg(help=f"The opposite of --{setting.name}.")
            flags.append((f"no_{setting.name}", Annotated[bool, _hint(False), opposite], False))
    return groups


def _hint(default: Any) -> Any:
    """A setting that is left open says in its own words what then happens."""
    if default is inspect.Parameter.empty:
        return tyro.conf.arg()
    if default is None or default is False or default == ():
        return tyro.conf.arg(help_behavior_hint="")
    shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
    return tyro.conf.arg(help_behavior_hint=f"(default: {shown})")


def _stated(flags: dict[str, Any]) -> Stated:
    """Only those that were given, as a Python caller would pass them."""
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    return {
        name.removeprefix("no_"): False if name.startswith("no_") else value for name, value in given.items()
    }
