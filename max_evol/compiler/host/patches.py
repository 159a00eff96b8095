"""What the user's code sees replaced while it is traced. Everything is put back afterwards."""

import builtins
import contextlib
import copy
import functools
import inspect
import io
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.overrides import TorchFunctionMode

from max_evol.capture.host_values import DRAWS
from max_evol.capture.operators import body_of
from max_evol.compat import torch_host_functions, torch_inductor, torch_tracing, triton_tracing
from max_evol.compiler.host import (
    keywords,
    launch_recording,
    number_functions,
    random_numbers,
    scalars,
    tensors,
    tuning,
    user_code,
)
from max_evol.compiler.host.ops import decomposition, sparse
from max_evol.compiler.host.ops.catalog import FACTORIES, OPS
from max_evol.compiler.host.recorder import RUNNING, TracedValue

# The copies that `divert` made. They share the user's code, and may outlive their trace.
BODIES: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()


class Patches(contextlib.ExitStack):
    """The replacements made for one trace, which are undone when it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._replacements: dict[int, object] = {}  # by the id of what they replace
        self._seen: set[types.CodeType] = set()
        self._names: set[tuple[int, str]] = set()
        self._importing = 0
        self._imported = False
        self._globals: list[tuple[dict[str, Any], str, Any, Any]] = []

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute until the trace ends."""
        if name in vars(owner) or name == "__code__":
            self.callback(setattr, owner, name, vars(owner).get(name, getattr(owner, name)))
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def restore_globals(self) -> None:
        """Undo what a run did to the user's globals.

        So each run starts from the same state, and none leaves a stand-in in the user's caches.
        """
        if self._imported:  # a module registers itself once: what it has done must stay
            self._globals = [_snapshot(scope, name) for scope, name, _, _ in self._globals]
            self._imported = False
        for scope, name, value, contents in self._globals:
            scope[name] = value
            if contents is not None:
                value.clear()
                (value.extend if isinstance(value, list) else value.update)(contents)

    def replace_function(self, module: object, name: str, value: object) -> None:
        """Replace a function, also where the user has it from `from module import name`."""
        self._replacements[id(getattr(module, name))] = value
        self.replace(module, name, value)

    def divert(self, function: types.FunctionType, handler: Callable[..., Any]) -> Any:
        """Send every call of `function`, by whatever reference, to `handler`.

        Return a copy of the function that still runs its body.
        """
        code = function.__code__
        body = types.FunctionType(
            code,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        BODIES.add(body)
        body.__kwdefaults__, body.__doc__ = function.__kwdefaults__, function.__doc__
        # Decorators read the signature at each call, and the new code has none to speak of.
        self.replace(function, "__signature__", inspect.signature(function))
        stub = _stub(code.co_freevars)
        constants = tuple(handler if c == "handler" else c for c in stub.co_consts)
        self.replace(function, "__code__", stub.replace(co_consts=constants))
        return body

    def watch(self, frame: types.FrameType, event: str, result: object) -> None:
        """Patch a user's function's globals as it starts, and read its names as it returns."""
        code = frame.f_code
        if event not in ("call", "return") or not user_code.is_user_file(code.co_filename):
            return
        if code.co_name == "<module>":
            self._importing += 1 if event == "call" else -1
            self._imported = True
        elif event == "return" and RUNNING:
            RUNNING[-1].read_names(frame)
            RUNNING[-1].codes[code] = None
        elif not self._importing:
            if code not in self._seen:
                self._seen.add(code)
                for name in code.co_names:
                    self._replace_global(frame.f_globals, name)
                named = (frame.f_globals.get(name) for name in code.co_names)
                self._uncache_attributes([*named, *frame.f_locals.values()], code.co_names)
            if RUNNING and user_code.tests_identity(code):
                scalars.decide_flags(frame)

    def _uncache_attributes(self, owners: list[Any], names: tuple[str, ...]) -> None:
        """Bypass the cache of each function that code can reach as an attribute of these."""
        for owner in owners:
            is_module = type(owner) is types.ModuleType
            kind = owner if issubclass(type(owner), type) else type(owner)
            for scope in [owner] if is_module else kind.__mro__:
                for name in vars(scope).keys() & names:
                    value = vars(scope)[name]
                    if (plain := _uncached_method(value)) is not value:
                        self.replace(scope, name, plain)
                    elif issubclass(type(value), type | types.ModuleType):
                        owners += [] if any(value is each for each in owners) else [value]

    def _replace_global(self, scope: dict[str, Any], name: str) -> None:
        if (id(scope), name) in self._names:
            return
        self._names.add((id(scope), name))
        if name in scope:
            value = scope[name]
            replacement = self._replacements.get(id(value), _undecorated(value))
            if replacement is not value:
                scope[name] = replacement
                self.callback(scope.__setitem__, name, value)
            self._globals.append(_snapshot(scope, name))
        elif name in number_functions.BUILTINS:
            scope[name] = number_functions.BUILTINS[name]
            self.callback(scope.pop, name)


@contextlib.contextmanager
def tracing() -> Iterator[Patches]:
    """Make PyTorch, Triton and the number functions record what they are asked, within a block."""
    with Patches() as patches:
        replace_function = patches.replace_function
        number_functions.install(replace_function)
        # PyTorch's parser would turn a symbolic size into a number before any mode saw it.
        torch_tracing.wrap_functions(replace_function, [*OPS, *DRAWS], _traced)
        for module, name in torch_host_functions.INTEGER_DRAWS:
            replace_function(module, name, _integer_draw(name, getattr(module, name)))
        factories = dict.fromkeys(sparse.FACTORIES, sparse.TracedSparse)
        torch_tracing.replace_names(replace_function, factories)
        torch_tracing.bypass_wrappers(patches.replace, replace_function)
        triton_tracing.divert_launches(
            patches.replace, launch_recording.launch, launch_recording.run
        )
        triton_tracing.divert_best_config(patches.replace, tuning.best_config)
        patches.enter_context(_Operations())
        patches.enter_context(contextlib.redirect_stdout(io.StringIO()))
        patches.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(patches.watch)
        yield patches


class _Operations(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        operator = torch_tracing.operator_name(func)
        finders = torch_inductor.operator_body, torch_tracing.custom_op_body, body_of
        if body := next(filter(None, (find(operator) for find in finders)), None):
            with self:
                return body(*args, **kwargs)
        if name in DRAWS or any(map(tensors.is_traced, torch_tracing.tree_leaves((args, kwargs)))):
            return tensors.call_function(func, args, kwargs)
        if random_numbers.is_random(name) and name not in OPS:
            raise random_numbers.refusal(name)
        allocates = name in FACTORIES and name.startswith("new_")
        if allocates or (name in OPS and _holds_stand_in([args, *kwargs.values()])):
            return tensors.call_function(func, args, kwargs)
        return func(*args, **kwargs)


def _traced(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_code.co_filename
        is_defining = RUNNING and decomposition.is_running()
        asked = name in FACTORIES and (is_defining or user_code.is_user_file(caller))
        if RUNNING and (asked or _holds_stand_in([*args, *kwargs.values()])):
            return tensors.dispatch(name, args, kwargs)
        return real(*args, **kwargs)

    return function


def _integer_draw(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        if not (RUNNING and user_code.is_user_file(sys._getframe(1).f_code.co_filename)):
            return real(*args, **kwargs)
        if (given := keywords.ask(keywords.here())) is None:
            raise random_numbers.refusal(name)
        return given.item()

    return draw


def _holds_stand_in(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_stand_in, value))
    return issubclass(type(value), TracedValue)


def _snapshot(scope: dict[str, Any], name: str) -> tuple[dict[str, Any], str, Any, Any]:
    value = scope[name]
    return scope, name, value, copy.copy(value) if isinstance(value, dict | list | set) else None


def _undecorated(value: Any) -> Any:
    """Return a function without its `lru_cache` or `torch.compile`.

    A cache would pin the sizes that it hashes, and keep stand-ins after the trace.
    """
    if isinstance(value, functools._lru_cache_wrapper):
        return value.__wrapped__
    if type(value) is types.FunctionType:
        return torch_tracing.without_compile(value)
    return value


def _uncached_method(value: Any) -> Any:
    """Return an attribute without the `lru_cache` that the user gave it, if it has one."""
    is_wrapped = type(value) in (classmethod, staticmethod)
    function = value.__func__ if is_wrapped else value
    if type(function) is not functools._lru_cache_wrapper:
        return value
    code = getattr(function.__wrapped__, "__code__", None)
    if not (code and user_code.is_user_file(code.co_filename)):
        return value
    return type(value)(function.__wrapped__) if is_wrapped else function.__wrapped__


@functools.cache
def _stub(free: tuple[str, ...]) -> types.CodeType:
    """Return code that calls a constant, with as many free variables as the code it replaces."""
    names = ", ".join(f"cell_{index}" for index in range(len(free)))
    source = (
        f"def outer({names}):\n"
        " def stub(*args, **kwargs):\n"
        f"  {f'nonlocal {names}' if names else 'pass'}\n"
        "  handler = 'handler'\n"
        "  return handler(*args, **kwargs)"
    )
    outer = builtins.compile(source, "<diverted>", "exec").co_consts[0]
    return next(c for c in outer.co_consts if isinstance(c, types.CodeType))
