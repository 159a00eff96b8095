"""A `torch.autograd.Function` as two functions of the port, which `jax.custom_vjp` joins.

One is the forward code alone. The other runs it as in training, pauses for the cotangents, and goes
on with the backward code. So `ctx` may hold anything, and views and sizes stay what they were.
"""

import contextlib
import inspect
import linecache
import traceback
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from max_evol.compiler.host import (
    arguments,
    arrays,
    calls,
    results,
    tensors,
    user_code,
    user_raises,
)
from max_evol.compiler.host.arguments import NotPortable, flatten
from max_evol.compiler.host.naming import function_names, unique
from max_evol.compiler.host.passes import PAUSE
from max_evol.compiler.host.recorder import InlineRequest, TraceState, current
from max_evol.compiler.host.traced_function import FunctionRun, TracedFunction
from max_evol.compiler.ir.host import NONE, HostConstant, Subscript, apply

BACKWARD = "/backward"  # ends the name of the case in which a backward pass is traced


class _GradientNeeds(tuple[bool, ...]):
    """Stands in for `ctx.needs_input_grad`, and remembers the entry that was read last."""

    asked: int | None = None

    def __getitem__(self, index: Any) -> Any:
        self.asked = range(len(self))[index] if type(index) is int else None
        return super().__getitem__(index)


class _NoGradientError(Exception):
    """A Function has raised on learning that the argument at a position needs a gradient."""


class AutogradContext:
    """Stands in for the `ctx` of a `torch.autograd.Function`."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(getattr(arg, "requires_grad", False) for arg in args)
        self.saved_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()

    def save_for_backward(self, *saved: object) -> None:
        self.saved_tensors = saved

    def mark_non_differentiable(self, *marked: object) -> None:
        self.non_differentiable = marked

    def save_for_forward(self, *args: object) -> None:
        return None

    mark_dirty = set_materialize_grads = save_for_forward


def takes_context(cls: Any) -> bool:
    """Return whether a Function's `forward` takes `ctx` first."""
    return bool(cls.setup_context is torch.autograd.Function.setup_context)


def signature(cls: Any) -> inspect.Signature:
    """Return the signature of a Function's `forward`, without `ctx`."""
    whole = inspect.signature(cls.forward)
    return whole.replace(parameters=[*whole.parameters.values()][takes_context(cls) :])


@dataclass
class AutogradFunctions:
    """The Functions met in one pass over a source."""

    trace_state: TraceState
    taken: list[str]
    cases: Container[str]  # those in which backward passes are traced. Empty: forward alone
    traced_functions: dict[Any, tuple[TracedFunction, TracedFunction]] = field(default_factory=dict)

    def apply(self, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Trace `cls.apply`, and its backward pass too in a case with gradients."""
        case = current().case
        if not self.cases or self.trace_state.within or not any(map(_is_float, args)):
            return _forward(self.trace_state, cls, AutogradContext(args), args, kwargs)
        forward, backward = self.traced_functions.get(cls) or self._pair(cls)
        bound = signature(cls).bind(*args, **kwargs)
        if bound.kwargs or any(len(path) > 1 and _is_float(v) for path, v in flatten(args)):
            raise user_code.refuse(f"{cls.__name__} takes keywords, or tensors inside a list")
        try:
            result = _call(forward, bound.args)
        except InlineRequest as request:
            if request.code is not forward.code:
                raise
            message = f"{cls.__name__} shares memory or an object with its caller"
            raise user_code.refuse(message) from None
        if any(results.is_number(part) for _, part in flatten(result)):
            raise user_code.refuse(f"{cls.__name__} returns a Python number")
        if case in self.cases:
            assert forward.last
            self._trace_backward(backward, forward.last, f"{case}{BACKWARD}")
        return result

    def _pair(self, cls: Any) -> tuple[TracedFunction, TracedFunction]:
        name, *former = function_names(cls.__name__, self.taken)
        self.taken += [name, *former, unique(f"{name}_vjp", self.taken)]
        codes = [inspect.unwrap(method).__code__ for method in (cls.forward, cls.backward)]
        asked = tuple({n: None for code in codes for n in self.trace_state.keywords.get(code, ())})
        first = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in asked]
        own = signature(cls).replace(parameters=[*first, *signature(cls).parameters.values()])
        forward = TracedFunction(
            name,
            own,
            lambda *args, **kwargs: _forward(
                self.trace_state, cls, AutogradContext(args), args, kwargs
            ),
            codes[0],
            f"The source's {cls.__name__}.",
            backward=self.taken[-1],
            keywords=asked,
            former_name=next(iter(former), None),
        )
        backward = TracedFunction(
            self.taken[-1],
            own,
            lambda *args, **kwargs: _backward(self.trace_state, cls, forward, args, kwargs),
            codes[1],
            f"The results of {name} in training, and a backward pass with its residuals.",
            returns_writes=False,
            keywords=asked,
        )
        self.traced_functions[cls] = forward, backward
        return forward, backward

    def _trace_backward(self, traced: TracedFunction, forward: FunctionRun, case: str) -> None:
        try:
            run = FunctionRun(case, forward.given, forward.positional)
            traced.keep(traced.run(self.trace_state, run))
        except _NoGradientError:  # that argument is now left out
            self._trace_backward(traced, forward, case)
        except (NotPortable, InlineRequest):
            raise user_code.refuse(f"{traced.name} uses a tensor that it is not given") from None


def _call(traced: TracedFunction, args: tuple[Any, ...]) -> Any:
    """Call a Function's forward with a copy of each strided view, which cannot be passed as one.

    A copy will do unless it is written.
    """
    views = [tensors.view_of(arg) if tensors.is_traced(arg) else None for arg in args]
    strided = [i for i, view in enumerate(views) if view and view.base is not view]
    copies = {i: args[i].clone(memory_format=torch.contiguous_format) for i in strided}
    before = [tensors.view_of(copy).storage.version for copy in copies.values()]
    result = calls.call(traced, *(copies.get(i, arg) for i, arg in enumerate(args)))
    if before != [tensors.view_of(copy).storage.version for copy in copies.values()]:
        raise InlineRequest(traced.code)
    return result


@contextlib.contextmanager
def _within(trace_state: TraceState, part: str) -> Iterator[None]:
    outer = trace_state.within
    trace_state.within = outer or part
    try:
        with torch.no_grad():
            yield
    finally:
        trace_state.within = outer


def _forward(
    trace_state: TraceState, cls: Any, ctx: AutogradContext, args: Any, kwargs: dict[str, Any]
) -> Any:
    with _within(trace_state, "forward"):
        return cls.forward(*[ctx] * takes_context(cls), *args, **kwargs)


def _backward(
    trace_state: TraceState, cls: Any, forward: TracedFunction, args: Any, kwargs: dict[str, Any]
) -> Any:
    asked = list(current().keywords.values())
    given = arguments.describe(forward.signature.bind(*asked, *args).arguments)
    primal = forward.variants[arguments.specs(arguments.with_defaults(forward.signature, given))][0]
    for position, arg in enumerate(args, len(asked)):
        if _is_float(arg) and position not in forward.undifferentiated:
            tensors.view_of(arg).requires_grad = True
    ctx = AutogradContext(args)
    ctx.needs_input_grad = needs = _GradientNeeds(ctx.needs_input_grad + (False,) * len(kwargs))
    with _within(trace_state, "backward"), _noticing_refusals(forward, needs, len(asked)):
        returned = _forward(trace_state, cls, ctx, args, kwargs)
        if not takes_context(cls):
            cls.setup_context(ctx, (*args, *kwargs.values()), returned)
        found = cls.backward(ctx, *_pause(ctx, returned, primal))
        pairs = zip(args, _as_tuple(found), strict=False)
        grads = (_fitted(grad, arg) if _is_float(arg) else None for arg, grad in pairs)
        return (*[None] * len(asked), *grads)


@contextlib.contextmanager
def _noticing_refusals(
    forward: TracedFunction, needs: _GradientNeeds, first: int
) -> Iterator[None]:
    """Note the argument that `assert not ctx.needs_input_grad[3]`, or the like, is about.

    On a path that no case takes, the error is a check of the sizes that lead there.
    """
    try:
        yield
    except Exception as error:
        if current().case is None or needs.asked is None:
            raise
        if not needs[needs.asked] or not _is_about_needs(error):
            raise
        forward.undifferentiated.add(first + needs.asked)
        raise _NoGradientError from error


def _is_about_needs(error: Exception) -> bool:
    """Whether it is from an `assert` on `needs_input_grad`, or a `raise` under such an `if`."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    lines = (linecache.getline(last.filename, (last.lineno or 0) - n) for n in (0, 1))
    return bool(user_raises.raised(error, ())) and any("needs_input_grad" in each for each in lines)


def _pause(ctx: AutogradContext, returned: Any, primal: FunctionRun) -> list[Any]:
    """Hand the results over, and return a cotangent for each.

    Results that differ in form from those of the forward code alone are left for that to compute.
    """
    alike = primal.returned is primal.result and _outline(returned) == _outline(primal.result)
    grads = current().assign(apply(PAUSE, arguments.operand(returned) if alike else NONE))
    current().label(grads, "grads", weak=False)
    seen = dict(enumerate(map(_outline, _as_tuple(primal.result))))

    def cotangent(position: int, result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return None
        if not _is_float(result) or any(result is t for t in ctx.non_differentiable):
            return torch.zeros_like(result)
        if seen.get(position) != _outline(result):
            raise user_code.refuse("a Function returns other tensors when it is differentiated")
        like = tensors.view_of(result)
        view = arrays.new(Subscript(grads, (HostConstant(position),)), like.shape, like.dtype)
        view.storage.is_cotangent = view.is_shared = True
        current().label(view.storage.variable, f"grads_{position}", weak=True)
        return tensors.to_user(view)

    return [cotangent(*pair) for pair in enumerate(_as_tuple(returned))]


def _outline(result: Any) -> list[object]:
    def of(value: Any) -> object:
        if tensors.is_traced(value):
            return tensors.state_of(value).rank, tensors.state_of(value).dtype
        return value if isinstance(value, str | bool) else type(value)

    return [(path, of(value)) for path, value in flatten(result)]


def _fitted(grad: Any, arg: Any) -> Any:
    """Sum a gradient down to its argument's shape and give it that type, as autograd does."""
    if grad is None:
        return None
    have, want = (arrays.sizes(tensors.view_of(tensor)) for tensor in (grad, arg))
    padded = [1] * (len(have) - len(want)) + want
    axes = [axis for axis, (a, b) in enumerate(zip(have, padded, strict=False)) if a != b]
    if axes or len(have) != len(want):
        grad = (grad.sum(axes) if axes else grad).reshape(arg.shape)
    return grad.to(arg.dtype)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple) else (value,)


def _is_float(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    view = tensors.view_of(value)
    return "float" in view.dtype and not view.item
