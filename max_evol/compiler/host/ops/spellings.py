"""The other names that PyTorch takes for an operation's arguments."""

import inspect
from collections.abc import Callable
from typing import Any

from max_evol.compiler.host import user_code

# Each name in the table's rows, and what PyTorch also calls it: in NumPy's manner, or in another
# operation that shares the row. The source has already run, so PyTorch took the name that it used.
_SYNONYMS = {
    "input": "x a x1 self tensor A",
    "other": "x2 mat2 vec tensor exponent the_template",
    "dim": "axis",
    "keepdim": "keepdims",
    "dim0": "axis0",
    "dim1": "axis1",
    "mat1": "batch1",
    "mat2": "batch2",
    "p": "ord",
    "dims": "repeats",
    "data": "obj s",
    "src": "other x2",
    "training": "train",
    "split_size_or_sections": "split_size split_sizes",
}


def with_spellings(name: str, row: Callable[..., Any]) -> Callable[..., Any]:
    """Return a row that takes every name for its arguments, and refuses any that it lacks."""
    signature = inspect.signature(row)
    own = signature.parameters.keys()

    def own_name(key: str, positional: int) -> str:
        # `tensor` is the first operand of some operations, and the second of others.
        left = list(own)[positional:] if key == "tensor" else own
        meant = (each for each in left if key in _SYNONYMS.get(each, "").split())
        return key if key in own else next(meant, key)

    def spelled(*args: Any, **kwargs: Any) -> Any:
        kwargs = {own_name(key, len(args)): value for key, value in kwargs.items()}
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise user_code.refuse(f"this form of `{name}` is not supported: {error}") from None
        return row(*args, **kwargs)

    return spelled
