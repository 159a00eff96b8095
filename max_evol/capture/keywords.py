"""Arguments that a case passes by name. They travel as one last positional argument."""

from collections.abc import Sequence
from typing import Any

MARK = "**"  # the only key of that argument


def joined(args: Sequence[Any], named: dict[str, Any]) -> tuple[Any, ...]:
    """Return a call's arguments as one tuple."""
    return (*args, {MARK: named}) if named else tuple(args)


def split(args: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Undo `joined`."""
    if args and type(args[-1]) is dict and args[-1].keys() == {MARK}:
        return tuple(args[:-1]), args[-1][MARK]
    return tuple(args), {}
