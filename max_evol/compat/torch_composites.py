"""Runs PyTorch's own code, in C++ too, on tensors that have only a type and symbolic sizes.

The sizes are the caller's own stand-ins for numbers, so a test of one is the caller's to record.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree

from max_evol.compat.torch_dispatch import DispatchMode, without_function_modes

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_KINDS = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{n: getattr(operator, n) for n in ("add", "sub", "mul", "mod", "neg", "pow")},
    **{n: getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("floordiv", "int_floordiv"), operator.floordiv),
    **dict.fromkeys(("truediv", "int_truediv", "float_truediv"), operator.truediv),
    "float_pow": operator.pow,
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": lambda test: not test,
    "sym_float": lambda number: number * 1.0,
    "sym_min": min,
    "sym_max": max,
    "floor": math.floor,
    "ceil": math.ceil,
}
_TESTS = ("guard_bool", "guard_or_false", "guard_or_true", "guard_size_oblivious", "expect_true")
_LAYOUT = {
    "is_contiguous": True,
    "is_non_overlapping_and_dense": True,
    **{f"is_channels_last_{n}_{d}d": False for n in ("contiguous", "strides") for d in (2, 3)},
}


class _Node:
    """What a `torch.SymInt` asks to compute for it."""

    def __init__(self, number: Any) -> None:
        self.number = number

    def __getattr__(self, name: str) -> Callable[..., Any]:
        number = self.number
        if name in _FUNCTIONS:
            return lambda *others: _Node(_FUNCTIONS[name](number, *(o.number for o in others)))
        answers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys((*_TESTS, "bool_"), lambda *_: bool(number)),
            **dict.fromkeys(("guard_int", "int_"), lambda *_: int(number)),
            **dict.fromkeys(("wrap_int", "wrap_float", "wrap_bool"), _Node),
            **{f"is_{k.__name__}": lambda k=k: number.__class__ is k for k in _KINDS},
            "guard_float": lambda *_: float(number),
            "statically_known_true": lambda *_: number is True,
            "constant_bool": lambda: number if type(number) is bool else None,
            "maybe_as_int": lambda: number if type(number) is int else None,
            "is_nested_int": lambda: False,
            # PyTorch then asks about the layout as a whole, and tests no size for that.
            "has_hint": lambda: False,
            **{n: lambda *_, known=known: _Node(known) for n, known in _LAYOUT.items()},
            "clone": lambda: self,
            "str": lambda: "a size",
        }
        if name not in answers:
            raise AttributeError(name)
        return answers[name]


class _Outline(torch.Tensor):
    """A dense tensor with no elements, which holds the caller's stand-in."""

    held: Any
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{func} is called outside `run_composite`")


class _Forwarding(DispatchMode):
    def __init__(self, call: Callable[..., Any], is_traced: Callable[[object], bool]) -> None:
        super().__init__()
        self._call, self._is_traced = call, is_traced

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._EnableTorchFunction(), torch.inference_mode(False), torch.no_grad():
            return self.outlined(self._call(func, *_held((args, kwargs or {}))))

    def outlined(self, tree: Any) -> Any:
        def convert(value: Any) -> Any:
            if not self._is_traced(value):
                is_stand_in = value.__class__ in _KINDS and type(value) not in _KINDS
                return _KINDS[value.__class__](_Node(value)) if is_stand_in else value
            sizes, dtype = tuple(value.shape), value.dtype
            strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
            with without_function_modes(), torch.inference_mode():
                made = torch.Tensor._make_wrapper_subclass(
                    _Outline,
                    [*map(convert, sizes)],
                    [*map(convert, strides)],
                    0,
                    dtype=dtype,
                    device="meta",
                )
            made.held = value
            return made

        return _pytree.tree_map(convert, tree)


def _held(tree: Any) -> Any:
    def convert(value: Any) -> Any:
        if type(value) is _Outline:
            return value.held
        return value.node.number if type(value) in _KINDS.values() else value

    return _pytree.tree_map(convert, tree)


def run_composite(
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    call: Callable[..., Any],
    is_traced: Callable[[object], bool],
) -> Any:
    """Run `function` on stand-ins, with `call(operator, args, kwargs)` for each ATen operation."""
    mode = _Forwarding(call, is_traced)
    args, kwargs = mode.outlined((args, kwargs))
    # Without autograd, an operation that is defined by others reaches the mode whole.
    with without_function_modes(), torch.inference_mode(), mode:
        return _held(function(*args, **kwargs))


def cpp_definition(operator: Any) -> Callable[..., Any] | None:
    """Return the C++ code that defines an ATen operator by others, if that is what PyTorch runs."""
    if _COMPOSITE in operator.py_kernels or not operator.has_kernel_for_dispatch_key(_COMPOSITE):
        return None
    return operator.decompose


def python_definition(operator: Any) -> Callable[..., Any] | None:
    return decomposition_table.get(operator) or operator.py_kernels.get(_COMPOSITE)
