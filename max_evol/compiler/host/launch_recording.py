"""Records a Triton launch, through the decorators around its kernel."""

import ast
import inspect
import operator
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from max_evol.compat.triton_runtime import StandIn, as_pointer
from max_evol.compat.triton_tracing import (
    Autotuner,
    Heuristics,
    JITFunction,
    KernelParam,
    TensorWrapper,
)
from max_evol.compiler.host import (
    algebra,
    arrays,
    constant_folding,
    kernel_wrappers,
    runtime_grid,
    scalars,
    tensors,
    user_code,
)
from max_evol.compiler.host.addresses import AddressTable, DataPointer
from max_evol.compiler.host.arrays import TensorView
from max_evol.compiler.host.checked_ranges import checked_range
from max_evol.compiler.host.ops import views
from max_evol.compiler.host.ops.registry import dtype_name, static_number
from max_evol.compiler.host.recorder import RUNNING, current
from max_evol.compiler.host.statements import KernelLaunch, LaunchSample, is_symbolic
from max_evol.compiler.host.tuning import OPTIONS, TUNED, KernelTuning, symbolic_config
from max_evol.compiler.ir.host import variables
from max_evol.compiler.ir.program import ScalarArg, TensorArg
from max_evol.compiler.ir.static import Expr

_TRITON_TYPES = {
    "u1": "bool",
    "i1": "bool",
    **{
        f"{short}{bits}": f"{name}{bits}"
        for bits in (8, 16, 32, 64)
        for short, name in (("i", "int"), ("u", "uint"))
    },
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
}


def launch(kernel: Any, /, *args: Any, grid: Any, **kwargs: Any) -> object:
    """Do what `kernel[grid](...)` does."""
    if kernel_wrappers.is_traced(kernel):
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)
    return run(kernel, *args, grid=grid, **kwargs)


def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> object:
    """Record a launch. It replaces the `run` of a kernel and of each decorator."""
    compiled = StandIn(kernel, dict(kwargs))
    if warmup:
        return compiled
    current().read_names()
    function = kernel
    while not isinstance(function, JITFunction):
        function = function.fn
    tunings = current().trace_state.tunings
    tuning = tunings.setdefault(function.fn.__code__, KernelTuning(len(tunings), function.__name__))
    named = dict(zip(function.arg_names, args, strict=False))
    while kernel is not function:
        if isinstance(kernel, Autotuner):
            _autotune(kernel, tuning, named, kwargs)
        elif isinstance(kernel, Heuristics):
            for name, heuristic in kernel.values.items():
                kwargs[name] = heuristic({**named, **kwargs})
        kernel = kernel.fn
        if kernel_wrappers.is_traced(kernel):
            return kernel.run(*args, grid=grid, warmup=False, **kwargs)
    options = {
        n: scalars.unwrap(kwargs[n])
        for n in OPTIONS
        if kwargs.get(n) is not None and not tuning.chose(n, scalars.unwrap(kwargs[n]))
    }
    bound = function.signature.bind(
        *args, **{k: v for k, v in kwargs.items() if k in function.arg_names}
    )
    bound.apply_defaults()
    for hook in function.pre_run_hooks:
        hook(*args, **kwargs)
    sizes = grid(bound.arguments) if callable(grid) else grid
    _record(
        function,
        bound.arguments,
        tuple(map(tensors.from_user, sizes)),
        options,
    )
    return compiled


def _autotune(
    tuner: Autotuner, tuning: KernelTuning, named: dict[str, Any], kwargs: dict[str, Any]
) -> None:
    config = symbolic_config(tuning, tuner, named, kwargs)
    given = {k: v for k, v in config.all_kwargs().items() if k not in named}
    kwargs.update(given)
    everything = {**named, **kwargs}
    # Triton resets these after tuning and never again, so a source can count on zeros only where
    # it has put nothing else. What `restore_value` and the tuner's hooks undo never happens here.
    for name in tuner.reset_to_zero:
        if tensors.is_traced(everything[name]) and tensors.view_of(everything[name]).storage.fresh:
            everything[name].zero_()
    if config.pre_hook:
        config.pre_hook(everything)


def _record(
    function: JITFunction, given: dict[str, Any], sizes: tuple[Any, ...], options: dict[str, Expr]
) -> None:
    recorder, trace_state = current(), current().trace_state
    values: dict[str, Any] = {}
    tested = _tested_names(function) if trace_state.pins_tests else set()
    for p in function.params:
        folded = _folded(p, given[p.name]) if p.name in tested else None
        values |= _parts(p.name, p, given[p.name]) if folded is None else {p.name: folded}
    grid = tuple(_length(size, axis, function.__name__, values) for axis, size in enumerate(sizes))
    pointers = {name: value for name, value in values.items() if isinstance(value, TensorView)}
    site = (function.fn.__code__, user_code.position(), *map(_specialisation, values.values()))
    # What a kernel writes is known only once it is lowered. A wrong guess costs one more trace.
    guess = frozenset(name for name, view in pointers.items() if view.storage.fresh)
    writes = trace_state.writes.get(site, frozenset()) | guess
    bases = {name: _base(view, list(pointers.values())) for name, view in pointers.items()}
    written = {pointers[name].storage: bases[name] for name in sorted(writes)}
    args = values | {
        name: _pointer(view, bases[name], view.storage in written)
        for name, view in pointers.items()
    }
    origins = {name: view.storage.origin for name, view in pointers.items()}
    sample = LaunchSample(recorder.case, dict(recorder.hints), origins, site)
    recorder.add(
        KernelLaunch(function.fn.__code__, args, grid, options, writes, function, (sample,))
    )
    for base in written.values():
        arrays.commit(base, arrays.read(base))
    for frame in user_code.user_frames() if len(RUNNING) == 1 else ():
        trace_state.callers.pop(
            frame.f_code, None
        )  # so that a function follows those that it calls
        trace_state.callers[frame.f_code] = None


def _length(size: Any, axis: int, kernel: str, values: dict[str, Any]) -> Expr:
    """Return the length of a grid's axis. One from a tensor's values is added to `values`."""
    if not isinstance(size, TensorView) or constant_folding.is_known(size):
        return static_number(size)
    length = arrays.new(arrays.read_as(views.reshape(size, ()), "int32"), [], "int32")
    length.item, values[runtime_grid.parameter(axis)] = True, length
    note = (
        f"Axis {axis} of {kernel}'s grid depends on a tensor's values, so "
        f"{runtime_grid.PROGRAMS} programs share its length in a loop."
    )
    current().trace_state.notes[note] = None
    return runtime_grid.PROGRAMS


def _tested_names(function: JITFunction) -> set[str]:
    """Return the names in the `if` tests of a kernel and of the jit functions that it calls."""
    nodes = list(ast.walk(ast.parse(function.src)))
    tests = (node.test for node in nodes if isinstance(node, ast.If | ast.IfExp))
    names = {node.id for test in tests for node in ast.walk(test) if isinstance(node, ast.Name)}
    read = (function.fn.__globals__.get(node.id) for node in nodes if isinstance(node, ast.Name))
    callees = {id(f): f for f in read if isinstance(f, JITFunction) and f is not function}
    return names.union(*map(_tested_names, callees.values()))


def _folded(parameter: KernelParam, value: Any) -> Any:
    """Return the number that Triton compiles into the kernel for an argument, if it does."""
    if not scalars.is_numeric(value) or any(TUNED in n for n in variables([scalars.unwrap(value)])):
        return None
    hint = current().hint(scalars.unwrap(value))
    if parameter.is_constexpr:
        return bool(value) if isinstance(hint, bool) else scalars.pinned(value)
    return 1 if type(hint) is int and not parameter.do_not_specialize and value == 1 else None


def _parts(name: str, parameter: KernelParam, value: Any) -> dict[str, Any]:
    value = as_pointer(value)
    if isinstance(value, TensorDescriptor):
        return _descriptor(name, value)
    if isinstance(value, AddressTable):
        return value.parts(name)
    if not isinstance(value, tuple) or parameter.is_constexpr:
        return {name: _argument(parameter, value)}
    parts: dict[str, Any] = {f"{name}.tuple": (len(value), type(value))}
    for index, item in enumerate(value):
        parts |= _parts(f"{name}_item{index}", parameter, item)
    return parts


def _argument(parameter: KernelParam, value: Any) -> Any:
    if isinstance(value, TensorWrapper):
        dtype = _TRITON_TYPES.get(str(value.dtype)) or dtype_name(value.dtype)
        return views.view(tensors.view_of(value.base), dtype=dtype)
    if isinstance(value, torch.Tensor):
        view = tensors.view_of(value)
        if not parameter.is_constexpr:
            return _by_value(view)
        value = static_number(view)
    if not scalars.is_numeric(value):
        return _constant(parameter.name, value)
    expr = scalars.unwrap(value)
    constexpr = parameter.is_constexpr or type(value).__name__ == "constexpr"
    return ScalarArg(
        expr, _TRITON_TYPES.get(parameter.annotation_type) or _type_of(expr), constexpr
    )


def _descriptor(name: str, descriptor: TensorDescriptor) -> dict[str, Any]:
    parts = {
        name: tensors.view_of(descriptor.base),
        f"{name}.descriptor": (len(descriptor.shape), descriptor.padding),
    }
    fields = {
        "size": descriptor.shape,
        "stride": descriptor.strides,
        "block": descriptor.block_shape,
    }
    for field, numbers in fields.items():
        for axis, expr in enumerate(map(scalars.unwrap, numbers)):
            dtype = "int64" if field == "stride" else "int32"
            parts[f"{name}_{field}{axis}"] = ScalarArg(expr, dtype, field == "block")
    return parts


def _by_value(view: TensorView) -> TensorView:
    if not view.item:
        return view
    dtype = "float32" if "float" in view.dtype else "bool" if view.dtype == "bool" else "int32"
    if view.dtype in ("int64", "uint32", "uint64") and not view.storage.counts:
        dtype = "int64"
    result = arrays.new(arrays.read_as(view, dtype), [], dtype)
    result.item = True
    return result


def _type_of(expr: Expr) -> str:
    hint = current().hint(expr)
    if isinstance(hint, bool | float):
        return "bool" if isinstance(hint, bool) else "float32"
    narrow = algebra.build("lt", algebra.build("abs", expr), 2**31)
    return "int32" if expr == -(2**31) or current().decide(narrow, "assumption") else "int64"


def _constant(name: str, value: Any) -> Any:
    if isinstance(value, DataPointer):
        return operator.index(value)  # which refuses
    if isinstance(value, tuple):
        return tuple(_constant(name, item) for item in value)
    if isinstance(value, torch.Tensor | TensorDescriptor):
        message = f"{name} is a constexpr that holds tensors: remove its annotation"
        raise user_code.refuse(message)
    return scalars.pinned(value) if scalars.is_numeric(value) else scalars.unwrap(value)


def _specialisation(value: Any) -> object:
    if isinstance(value, TensorView):
        return value.dtype
    if isinstance(value, ScalarArg):
        return value.value if value.constexpr and not is_symbolic(value.value) else value.dtype
    return value.fn.__code__ if inspect.isfunction(getattr(value, "fn", None)) else str(value)


def _base(view: TensorView, pointers: list[TensorView]) -> TensorView:
    """Return the view whose variable is a pointer's buffer.

    Pointers into one storage must share one buffer, or a write would not reach the others.
    """
    if all(other.base is view.base for other in pointers if other.storage is view.storage):
        return view.base
    if view.base.retyped or view.dtype != view.root.dtype:
        raise user_code.refuse("one launch is given the same memory as two different types")
    return view.root


def _pointer(view: TensorView, base: TensorView, written: bool) -> TensorArg:
    arrays.expose(view.storage)
    recorder, buffer = current(), arrays.read(base).name
    may_be_checked = recorder.passed and view.dtype in ("int32", "int64") and not written
    return TensorArg(
        buffer=buffer,
        dtype=view.dtype,
        buffer_shape=base.shape,
        offset=view.offset,
        shape=view.shape,
        strides=view.strides,
        fresh=written and view.storage.fresh,
        by_value=view.item,
        fill=view.storage.fill if view.dtype == view.root.dtype else None,
        checked=checked_range(recorder.steps, recorder.passed, buffer) if may_be_checked else None,
    )
