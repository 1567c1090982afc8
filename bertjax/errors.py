"""The one exception that stands for a user's mistake."""


class UsageError(ValueError):
    """Bad input or settings. The message says what is wrong, where, and what to do."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)
