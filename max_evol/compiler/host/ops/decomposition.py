"""Traces an operation that is not in the table through PyTorch's own definition of it."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from max_evol.compat import torch_composites
from max_evol.compat.torch_decompositions import decompositions, ending_at
from max_evol.compat.torch_dispatch import DispatchMode
from max_evol.compat.torch_tracing import tree_leaves
from max_evol.compiler.host import user_code
from max_evol.compiler.host.arrays import TensorStorage, TensorView
from max_evol.compiler.host.ops.catalog import OPS
from max_evol.compiler.host.recorder import current

# The definitions end in these. Only these mean what the table's rows of their names do.
PRIMITIVES = (
    *("abs", "add", "sub", "mul", "neg", "exp", "expm1", "log", "log1p", "log2", "sqrt", "rsqrt"),
    *("reciprocal", "sin", "cos", "tanh", "erf", "floor", "ceil", "trunc", "maximum", "minimum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where", "isfinite"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
)

# Through these alone, a definition has the derivatives of the operation that it defines.
_SMOOTH = (
    *("add", "sub", "neg", "mul", "div", "true_divide", "sum", "mean", "matmul", "softmax"),
    *("log_softmax", "where", "masked_fill", "gather", "__getitem__", "cat", "stack", "to"),
    *("view", "reshape", "squeeze", "unsqueeze", "transpose", "permute", "expand", "clone"),
    *("contiguous", "broadcast_tensors", "zeros_like", "new_full", "new_zeros"),
)

type _Dispatch = Callable[[str, Any, dict[str, Any]], Any]


@dataclass
class Definition:
    """One operation of the user's, while PyTorch's definition of it is traced."""

    name: str
    dispatch: _Dispatch
    is_traced: Callable[[object], bool]
    differentiated: set[TensorStorage]  # what follows from the operands that have gradients
    has_ties: bool = False

    def trace(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result. `function` is what the user called, if that is known."""
        run = self._by_name(args, kwargs)
        if not (run or function):
            raise unsupported(self.name)
        _running().append(self)
        watcher = sys.getprofile()
        sys.setprofile(None)  # it may import SymPy, which is none of the user's code
        try:
            with _WithoutDraws(), ending_at(OPS, self.dispatch):
                result = run() if run else self._composite(function, args, kwargs)
        except (Exception, user_code.TraceRefusal) as error:
            reason = "PyTorch has no definition of it by other operations that can be traced"
            raise unsupported(self.name, reason) from error
        finally:
            sys.setprofile(watcher)
            _running().pop()
        if self.has_ties:
            raise unsupported(self.name, "its definition has other derivatives at ties")
        return result

    def _by_name(self, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """Return a call of the first definition in Python that takes these arguments."""
        is_running = any(each.name == self.name for each in _running())
        for function in () if is_running else decompositions(self.name):
            signature = inspect.signature(function)
            first = next(iter(signature.parameters), "input")
            spellings = {"input": first, "axis": "dim", "keepdims": "keepdim"}
            named = {spellings.get(key, key): value for key, value in kwargs.items()}
            if "inplace" not in signature.parameters and not named.get("inplace"):
                named.pop("inplace", None)
            try:
                signature.bind(*args, **named)
            except TypeError:
                continue
            return functools.partial(function, *args, **named)
        return None

    def _composite(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return torch_composites.run_composite(function, args, kwargs, self._aten, self.is_traced)

    def _aten(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Trace an operation that PyTorch's own code calls."""
        name = operator.__name__.partition(".")[0]
        if name == "index":
            index = tuple(slice(None) if each is None else each for each in args[1])
            return self.dispatch("__getitem__", (args[0], index), {})
        if name in OPS or name.removesuffix("_") in OPS:
            return self.dispatch(name, args, kwargs)
        if definition := torch_composites.cpp_definition(operator):
            return self._composite(definition, args, kwargs)
        if definition := torch_composites.python_definition(operator):
            return definition(*args, **kwargs)
        raise unsupported(name)


def _running() -> list[Definition]:
    return current().trace_state.definitions


def follow(name: str, operands: Any, result: Any) -> None:
    """Note that a row has been traced, for the definitions that are running."""
    for definition in _running():
        made = [each.storage for each in tree_leaves(result) if isinstance(each, TensorView)]
        taken = (each.storage for each in tree_leaves(operands) if isinstance(each, TensorView))
        if made and not definition.differentiated.isdisjoint(taken):
            definition.differentiated.update(made)
            definition.has_ties |= name not in _SMOOTH


def is_running() -> bool:
    """Return whether a definition, and not the user's code, asks for the current operation."""
    return bool(_running())


class _WithoutDraws(DispatchMode):
    """Stops a definition that draws random numbers, which the port would hold as constants."""

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise unsupported(func.__name__)
        return func(*args, **(kwargs or {}))


def unsupported(name: str, reason: str | None = None) -> user_code.TraceRefusal:
    advice = "compute it outside, and pass its result as an argument"
    why = f"{reason}, so {advice}" if reason else advice
    return user_code.refuse(f"the PyTorch operation `{name}` is not supported in a launcher: {why}")
