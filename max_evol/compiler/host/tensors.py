"""The stand-in for a tensor, which sends every operation to the table."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from max_evol.capture import caches
from max_evol.capture.host_values import DRAWS
from max_evol.compat import torch_tracing
from max_evol.compat.torch_dispatch import without_function_modes
from max_evol.compiler.host import (
    arrays,
    constant_folding,
    keywords,
    random_numbers,
    scalars,
    user_code,
)
from max_evol.compiler.host.arrays import TensorView
from max_evol.compiler.host.ops import allocation, decomposition
from max_evol.compiler.host.ops.catalog import OPS, PROPERTIES
from max_evol.compiler.host.ops.registry import dtype_name, is_differentiated, static_number
from max_evol.compiler.host.recorder import TracedValue, TraceRecorder, check_owner, current
from max_evol.compiler.host.statements import is_symbolic
from max_evol.compiler.ir.host import GlobalName, apply, type_of
from max_evol.compiler.ir.program import ConstantArray

MAX_CONSTANT = 1 << 16  # elements

_IGNORED = ("device", "layout", "requires_grad", "pin_memory", "non_blocking")
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_METHODS = {
    **{name: name for name in ("lt", "le", "gt", "ge", "neg", "abs")},
    **{name: f"__{name}__" for name in ("getitem", "setitem", "bool")},
    "invert": "bitwise_not",
}
_RESHAPING = ("squeeze_", "unsqueeze_", "transpose_", "t_")
_DATA_SIZED = ("nonzero", "unique", "unique_consecutive", "masked_select", "argwhere")


class Tensor(torch.Tensor, TracedValue):
    """Stands in for a tensor.

    It is an empty torch.Tensor only so that isinstance holds. None of its own attributes is used.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_function(func, args, kwargs or {})

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") or name in _state(self):
            return object.__getattribute__(self, name)
        if name in PROPERTIES:
            return to_user(PROPERTIES[name](view_of(self)))
        if not hasattr(torch.Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if not callable(getattr(torch.Tensor, name)):
            raise user_code.refuse(f"Tensor.{name} is not supported")
        method = f"Tensor.{name}" if f"Tensor.{name}" in OPS else name
        own = getattr(torch.Tensor, name)
        return lambda *args, **kwargs: dispatch(method, (self, *args), kwargs, own)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            raise user_code.refuse("assigning to Tensor.data is not supported")
        _state(self)[name] = value

    def take_name(self, name: str, recorder: TraceRecorder, weak: bool) -> None:
        view = state_of(self)
        if view.storage.owner is not recorder or (view.name and view.name[0] <= weak):
            return
        view.name = (weak, name)
        for variable in view.copies if view.parent else [view.storage.variable]:
            recorder.label(variable, name, weak)

    def __eq__(self, other: object) -> Any:
        return dispatch("eq", (self, other), {}) if _is_operand(other) else False

    def __ne__(self, other: object) -> Any:
        return dispatch("ne", (self, other), {}) if _is_operand(other) else True

    def __hash__(self) -> int:
        return id(self)

    def __pos__(self) -> "Tensor":
        return self

    def __len__(self) -> int:
        return current().pin(view_of(self).shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter(dispatch("unbind", (self,), {}))

    def __index__(self) -> Any:
        return current().pin(static_number(view_of(self)))

    def __int__(self) -> int:
        return int(self.__index__())

    def __float__(self) -> float:
        return float(self.__index__())

    def __repr__(self) -> str:
        return "a tensor"

    def __format__(self, spec: str) -> str:
        if not user_code.is_in_message():
            note = f"The text at {user_code.place()} lacks a tensor's value: jax.jit cannot see it."
            current().trace_state.notes[note] = None
        return repr(self)


def is_traced(value: object) -> bool:
    return type(value) is Tensor


def state_of(tensor: Any) -> TensorView:
    """Return the view behind a stand-in, whichever run it belongs to."""
    return _state(tensor)["_view"]


def view_of(tensor: Any) -> TensorView:
    """Return a tensor's view in the running function. A real tensor becomes a constant."""
    if not is_traced(tensor):
        return _adopt(tensor)
    view = state_of(tensor)
    check_owner(view.storage.owner)
    return view


def from_user(value: Any) -> Any:
    """Convert the user's value to what the table's rows take."""
    if isinstance(value, torch.Tensor):
        return view_of(value)
    if isinstance(value, slice):
        return slice(*map(from_user, (value.start, value.stop, value.step)))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(from_user, value))
    return scalars.unwrap(value)


def to_user(value: Any) -> Any:
    """Convert a row's result to what the user's code sees."""
    if isinstance(value, TensorView):
        if value.proxy is None:
            value.proxy = torch_tracing.as_subclass(Tensor, _EMPTY)
            _state(value.proxy)["_view"] = value
        else:
            value.is_shared = True
        return value.proxy
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(to_user, value))
    return scalars.wrap(value) if is_symbolic(value) else value


def call_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Trace a PyTorch function, or a method of a real tensor, that is given a stand-in."""
    name = function.__name__
    if name.startswith("__") and name in vars(Tensor):
        return getattr(Tensor, name)(*args)
    is_primitive = torch_tracing.operator_name(function).startswith("prims::")
    if is_primitive and name.removesuffix(".default") not in decomposition.PRIMITIVES:
        raise decomposition.unsupported(f"prims.{name}")
    if name == "where" and "Tensor" in function.__qualname__:
        name = "Tensor.where"
    if torch_tracing.operator_name(function).startswith("aten::"):
        name = name.partition(".")[0]  # a row takes the arguments of every overload
    return dispatch(name.removesuffix(".default"), args, kwargs, function)


def dispatch(name: str, args: Any, kwargs: dict[str, Any], function: Any = None) -> Any:
    """Trace an operation through its row in the table, in place or with `out=` if so asked."""
    current().read_names()
    if name in DRAWS:
        keyword = None if decomposition.is_running() else keywords.ask(keywords.here())
        given, *positional = from_user([keyword, *args])
        named = {key: from_user(value) for key, value in kwargs.items()}
        return to_user(random_numbers.draw(name, given, positional, named))
    in_place = name not in OPS and name.endswith("_") and name[:-1] in OPS
    row = OPS.get(name[:-1] if in_place else name)
    if row is None:
        return _decomposed(name, args, kwargs, function)
    with without_function_modes():
        device = (kwargs["device"],) if name == "to" and "device" in kwargs else ()
        positional = from_user((*args, *device))
        named = {key: from_user(value) for key, value in kwargs.items() if key not in _IGNORED}
        target = positional[0] if in_place else named.pop("out", None)
        result = row(*positional, **named)
        constant_folding.remember(result, name, positional, named)
        decomposition.follow(name[:-1] if in_place else name, (positional, named), (result, target))
        if name in ("eq", "ne", "equal") and _is_cotangent_and_one(positional):
            result.unless_one = name == "ne"
        if in_place and name in _RESHAPING:
            return _reshape_in_place(name, target, result)
        if in_place and target.proxy is not None:
            return _store(name, target, result).proxy
        return to_user(result if target is None else _store(name, target, result))


def _decomposed(name: str, args: Any, kwargs: dict[str, Any], function: Any) -> Any:
    """Trace an operation that has no row through PyTorch's definition, or refuse it."""
    if name in _DATA_SIZED:
        raise decomposition.unsupported(name, "its result's size depends on the data")
    in_place = name.endswith("_") and not name.endswith("__")
    named = {key: value for key, value in kwargs.items() if key != "out"}
    target = args[0] if in_place else kwargs.get("out")
    given = map(view_of, filter(is_traced, torch_tracing.tree_leaves((args, kwargs))))
    # Inside another definition, that one follows what has gradients.
    varying = {v.storage for v in given if is_differentiated(v.dtype)}
    varying = set() if decomposition.is_running() else varying
    definition = decomposition.Definition(
        name[:-1] if in_place else name, dispatch, is_traced, varying
    )
    result = definition.trace(function if target is None else None, args, named)
    if target is None:
        return result
    with without_function_modes():
        _store(name, from_user(target), from_user(result))
    return target


def _reshape_in_place(name: str, target: TensorView, result: TensorView) -> Any:
    if target.is_shared or target.proxy is None:
        message = f"`{name}` changes the shape of an argument, or of a tensor that has other names"
        raise user_code.refuse(f"{message}: use `{name[:-1]}`")
    own = arrays.derive(
        result, result.shape, result.strides, get=lambda x: x, put=lambda x, new: new, reshaped=True
    )
    own.proxy, target.proxy = target.proxy, None
    _state(own.proxy)["_view"] = own
    return own.proxy


def _is_cotangent_and_one(pair: tuple[Any, ...]) -> bool:
    def is_one(value: Any) -> bool:
        if not isinstance(value, TensorView):
            return bool(value == 1)
        scalar = not value.rank and constant_folding.is_known(value)
        return value.storage.fill == 1 or (scalar and constant_folding.number(value) == 1)

    return any(isinstance(a, TensorView) and a.storage.is_cotangent for a in pair) and any(
        map(is_one, pair)
    )


def _store(name: str, target: Any, result: Any) -> Any:
    if not isinstance(target, TensorView):
        return tuple(_store(name, *pair) for pair in zip(target, result, strict=True))
    if result.storage is not target.storage:
        allocation.store(target, result)
    elif result is not target:
        raise user_code.refuse(f"`{name}` changes a tensor's shape in place: use `{name[:-1]}`")
    return target


def _adopt(tensor: torch.Tensor) -> TensorView:
    """Return the constant for a real tensor that the host code reaches without being passed it."""
    recorder = current()
    with without_function_modes():
        key = id(tensor), torch_tracing.write_count(tensor)
        if key not in recorder.adopted:
            recorder.adopted[key] = tensor, _constant(tensor)  # it must keep its id
    return recorder.adopted[key][1]


def _constant(tensor: torch.Tensor) -> TensorView:
    dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
    if caches.is_derived(tensor):
        message = "this tensor outlives the call, and may hide a parameter of the model"
        raise user_code.refuse(f"{message}: compute it from the parameter in each call")
    if tensor.numel() > MAX_CONSTANT:
        message = f"a tensor of more than {MAX_CONSTANT} elements is used as a constant"
        raise user_code.refuse(f"{message}: pass it, or register it as a buffer", "limit")
    data = tensor.tolist()
    constants, elements = current().trace_state.constants, tensor.flatten().tolist()
    made = ConstantArray.of(f"_CONSTANT_{len(constants) + 1}", shape, elements)
    name = constants.setdefault(repr(data), made).name
    view = arrays.new(apply("jnp.asarray", GlobalName(name), type_of(dtype)), shape, dtype)
    view.storage.frozen = "this writes to a tensor that outlives the call: pass it as an argument"
    view.recipe = "tensor", (data,), {"dtype": tensor.dtype}
    return view


def _state(tensor: Any) -> dict[str, Any]:
    return object.__getattribute__(tensor, "__dict__")


def _is_operand(value: object) -> bool:
    return isinstance(value, torch.Tensor) or scalars.is_numeric(value)


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: dispatch(name, args[::-1] if reflected else args, {})


def _updating(name: str) -> Callable[..., Any]:
    # To the user an item is a Python number, which `+=` replaces and does not change.
    return lambda x, y: dispatch(name if view_of(x).item else f"{name}_", (x, y), {})


_EMPTY = torch.empty(0)

for _operator, _name in _OPERATORS.items():
    setattr(Tensor, f"__{_operator}__", _method(_name))
    setattr(Tensor, f"__r{_operator}__", _method(_name, reflected=True))
    setattr(Tensor, f"__i{_operator}__", _updating(_name))
for _operator, _name in _METHODS.items():
    setattr(Tensor, f"__{_operator}__", _method(_name))
