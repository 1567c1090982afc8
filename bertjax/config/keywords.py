"""Functions whose arguments are a dataclass's fields, so that each setting is written once.

Such a class adds a function's own arguments to those of its settings. Type checkers and editors take the
function's signature from the class, and `help()` shows each field's description.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate

from bertjax.config.documentation import with_arguments

Stated = dict[str, Any]
"""The settings that a caller has given, without those that are None. They are not yet checked."""


def takes[**Arguments, Call, Result](
    call: Callable[Arguments, Call],
) -> Callable[[Callable[[Call, Stated], Result]], Callable[Arguments, Result]]:
    """The function gets a `call` that holds only that class's own fields, and the rest as `Stated`."""
    return functools.partial(_with_keywords, call)


def method_takes[**Arguments, Call, Owner, Result](
    call: Callable[Arguments, Call],
) -> Callable[[Callable[[Owner, Call, Stated], Result]], Callable[Concatenate[Owner, Arguments], Result]]:
    return functools.partial(_with_keywords, call)


def _with_keywords(call: Any, function: Callable[..., Any]) -> Any:
    settings, parameters = call.__bases__[0], inspect.signature(call).parameters
    own = {name: value for name, value in parameters.items() if name not in settings.__dataclass_fields__}
    declared = inspect.signature(function)
    owners = list(declared.parameters.values())[:-2]  # A method's `self`.
    own_signature = inspect.Signature(list(own.values()))

    @functools.wraps(function)
    def with_keywords(*values: Any, **keywords: Any) -> Any:
        stated = {name: keywords.pop(name) for name in list(keywords) if name not in own}
        settings.require_names(stated)
        bound = own_signature.bind(*values[len(owners) :], **keywords)
        bound.apply_defaults()
        arguments = object.__new__(call)
        vars(arguments).update(bound.arguments)
        stated = {name: value for name, value in stated.items() if value is not None}
        return function(*values[: len(owners)], arguments, stated)

    shown = own | dict(parameters)
    signature = declared.replace(parameters=[*owners, *shown.values()])
    vars(with_keywords)["__signature__"] = signature
    with_keywords.__doc__ = with_arguments(function.__doc__, call, shown)
    return with_keywords
