"""An argument that raises when it is used, which shows whether a function ignores it."""

from typing import NoReturn


class OpaqueValue:
    """Is not None, and supports nothing."""

    def _used(self, *_: object) -> NoReturn:
        raise TypeError("this value stands for an argument of unknown type")

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _used
