"""Triton's kernel objects, their launches and its autotuner."""

import contextlib
import functools
import gc
import inspect
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
import triton.testing
from triton.runtime import autotuner, jit

# A function under `triton.jit`.
JITFunction = jit.JITFunction
# A function under `triton.constexpr_function`. Its `fn` is the plain one.
ConstexprFunction = jit.ConstexprFunction
# Whatever can be launched as `kernel[grid](...)`: a jit function, or a decorator around one.
KernelInterface = jit.KernelInterface
# A tensor under `triton.reinterpret`. Its `base` is the tensor.
TensorWrapper = jit.TensorWrapper

# Compiles and launches a jit function on the GPU, also under `replacing_launches`.
compiled_run = JITFunction.run

_SETTLED = "_max_evol_settled"  # the attribute for an autotuner's choices under `retune`
_CONTENDERS = 8

_MOST_POSTPONED = 8


class KernelCall(NamedTuple):
    """A jit function, and the arguments of one launch."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class StandIn:
    """A compiled kernel, for launchers that size their grid by its use of registers."""

    n_regs, n_spills = 32, 0
    metadata = SimpleNamespace(shared=1024, num_warps=4, num_stages=3)
    name = "kernel"

    def __init__(self, function: Any, kwargs: dict[str, Any]) -> None:
        self._function, self._kwargs = function, kwargs
        self.asm = dict.fromkeys(("ttir", "ttgir", "llir", "ptx", "sass"), "")

    def _init_handles(self) -> None:
        return None

    def __getitem__(self, grid: Any) -> Any:
        def launch(*args: Any) -> object:
            given = self._function.arg_names[: len(args)]
            rest = {name: value for name, value in self._kwargs.items() if name not in given}
            return self._function[grid](*args, **rest)

        return launch


def as_pointer(value: Any) -> Any:
    """Return the tensor behind a library's own object with a `data_ptr`, which Triton takes too."""
    is_own = type(value).__module__.partition(".")[0] not in ("torch", "triton", "max_evol")
    if not (is_own and hasattr(type(value), "data_ptr")) or isinstance(value, torch.Tensor):
        return value
    for held in filter(torch.is_tensor, getattr(value, "__dict__", {}).values()):
        if held.data_ptr() == value.data_ptr():
            return held if held.dtype == value.dtype else TensorWrapper(held, value.dtype)
    raise TypeError(
        f"this {type(value).__name__} does not start where a tensor of its own does: "
        "pass the kernel a view of the tensor"
    )


def place_of(function: Any) -> tuple[str, int]:
    """Return a jit function's file, and the line of its `def`, which is below any decorators."""
    lines = enumerate(function.raw_src, function.starting_line_number)
    line = next(number for number, text in lines if text.lstrip().startswith("def "))
    return function.fn.__code__.co_filename, line


def language_function(name: str) -> Any:
    """Return the function of `triton.language` with this name, or `item`, which is not exported."""
    return getattr(tl.core if name == "item" else tl, name)


def disable_interpreter() -> None:
    """Make `triton.jit` ignore TRITON_INTERPRET, since an interpreted function has no IR."""
    os.environ.pop("TRITON_INTERPRET", None)
    triton.knobs.runtime.interpret = False


@contextlib.contextmanager
def replacing_launches(run: Callable[..., object], tune: Callable[..., object]) -> Iterator[None]:
    """Call `run` in the place of a jit function's `run` method, and `tune` of an autotuner's."""

    def on_tensors(function: Any, *args: Any, **kwargs: Any) -> object:
        named = {name: as_pointer(value) for name, value in kwargs.items()}
        return run(function, *map(as_pointer, args), **named)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(JITFunction, "run", on_tensors))
        # A library's own autotuner would time its configs, and may store what it finds.
        for tuner in _with_own_run(autotuner.Autotuner):
            stack.enter_context(mock.patch.object(tuner, "run", tune))
        yield


def around_launches(
    wrapper: Callable[[Any, Callable[[], object]], object],
) -> contextlib.AbstractContextManager[object]:
    """Call `wrapper(kernel, launch)` for each launch. `launch()` does what would have been done."""
    inner = JITFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> object:
        launch = functools.partial(inner, kernel, *args, **kwargs)
        return launch() if kwargs["warmup"] else wrapper(kernel, launch)

    return mock.patch.object(JITFunction, "run", run)


def _with_own_run(tuner: Any) -> set[type]:
    below = {found for each in tuner.__subclasses__() for found in _with_own_run(each)}
    return below | {tuner} if "run" in vars(tuner) else below


def pruned_configs(tuner: Any, named: dict[str, Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the configs that an autotuner would time. `named` are the positional arguments."""
    tuner.nargs = named
    return list(tuner.prune_configs(kwargs)) if len(tuner.configs) > 1 else tuner.configs


def choose_config(tuner: Any, config: Any, arguments: dict[str, Any]) -> None:
    """Do what an autotuner does between finding its best config and launching with it."""
    tuner.best_config = config
    if config.pre_hook:
        config.pre_hook(arguments | config.all_kwargs())


@contextlib.contextmanager
def tuning_in_parallel(threads: int) -> Iterator[None]:
    """Have each autotuner compile its configs side by side, and cache its times on disk."""
    prune = autotuner.Autotuner.prune_configs

    def prune_and_compile(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
        def compile_one(config: Any) -> None:
            tuner.fn.run(*tuner.nargs.values(), **kwargs | config.all_kwargs() | {"warmup": True})

        configs = list(prune(tuner, kwargs))  # a user's pruner may be a generator
        if type(tuner.cache) is dict and isinstance(_innermost(tuner), JITFunction):
            tuner.cache_results = True
        # A hook may change the arguments, such as a descriptor's block, for its own config.
        _side_by_side(compile_one, [config for config in configs if not config.pre_hook], threads)
        return configs

    with mock.patch.object(autotuner.Autotuner, "prune_configs", prune_and_compile):
        yield


def read_globals(function: Any) -> None:
    """Have Triton note the values of a kernel's globals, as it does at the first launch."""
    _ = function.cache_key


def compile_together(calls: list[KernelCall]) -> None:
    """Fill Triton's cache for launches that are about to be made one after another.

    Only kernels are taken whose globals Triton has read, and finds the same now, and that have no
    hooks.
    """

    def is_ready(function: Any) -> bool:
        read = function.used_global_vals.items()
        same = (scope.get(name) == value for (name, _), (value, scope) in read)
        return function.hash is not None and not function.pre_run_hooks and all(same)

    def compile_one(call: KernelCall) -> None:
        compiled_run(call.function, *call.args, grid=None, warmup=True, **call.kwargs)

    ready = [call for call in calls if is_ready(call.function)]
    _side_by_side(compile_one, ready, len(os.sched_getaffinity(0)))


def _side_by_side[T](compile_one: Callable[[T], None], jobs: list[T], threads: int) -> None:
    def attempt(job: T) -> None:
        with contextlib.suppress(Exception):  # its launch meets the error again, and judges it
            compile_one(job)

    if len(jobs) > 1:
        attempt(jobs[0])  # which also fills what the others share
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(attempt, jobs[1:]))


def _innermost(kernel: Any) -> Any:
    while not isinstance(kernel, JITFunction) and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def retune(call: Callable[[], object]) -> dict[str, list[Any]]:
    """Make the autotuners choose again while `call` runs, and return the choices by kernel.

    Each choice is made again only once. A library's own kind of cache may be a database of the
    user's, so its choices stand.
    """
    tuners = [found for found in gc.get_objects() if issubclass(type(found), autotuner.Autotuner)]
    plain = [tuner for tuner in tuners if type(tuner.cache) is dict]
    with contextlib.ExitStack() as stack:
        for tuner in plain:
            settled = vars(tuner).get(_SETTLED, {})
            stack.enter_context(mock.patch.object(tuner, "configs", _contenders(tuner, settled)))
            tuner.cache = dict(settled)
            tuner.cache_results = False  # or the old choice would be read back from disk
        call()
    for tuner in plain:
        vars(tuner)[_SETTLED] = dict(tuner.cache)
    chosen = {tuner: [tuner.best_config] for tuner in tuners if hasattr(tuner, "best_config")}
    chosen |= {tuner: list(tuner.cache.values()) for tuner in plain}
    return {tuner.base_fn.__name__: configs for tuner, configs in chosen.items() if configs}


def _contenders(tuner: Any, settled: dict[Any, Any]) -> list[Any]:
    """Return the configs worth timing again. A tuner has the times of its last key alone."""
    timings = getattr(tuner, "configs_timings", None) or {}
    if len(tuner.cache) != 1 or settled or len(timings) <= _CONTENDERS:
        return tuner.configs
    return sorted(timings, key=timings.__getitem__)[:_CONTENDERS]


@contextlib.contextmanager
def without_benchmarks() -> Iterator[list[Callable[[], object]]]:
    """Triton's timing helpers run nothing. Their sizes are far too large for an example.

    Yield a list that gets what they leave out: of a report, its first size for each line.
    """
    postponed: list[Callable[[], object]] = []

    def timed(fn: Any, *args: object, quantiles: Any = None, **kwargs: object) -> object:
        postponed[:] = [fn, *postponed[:_MOST_POSTPONED]]  # each may hold large tensors
        return [1.0] * len(quantiles) if quantiles and len(quantiles) > 1 else 1.0

    def report(mark: Any, *args: object, **kwargs: object) -> None:
        own = {k: v for k, v in kwargs.items() if k in inspect.signature(mark.fn).parameters}
        many = isinstance(mark.benchmarks, list | tuple)
        for bench in mark.benchmarks[:1] if many else [mark.benchmarks]:
            for x in list(bench.x_vals)[:1]:
                sizes = x if isinstance(x, list | tuple) else [x] * len(bench.x_names)
                own |= dict(zip(bench.x_names, sizes, strict=False)) | bench.args
                lines = sorted(bench.line_vals, key=lambda line: "triton" not in str(line).lower())
                postponed.extend(
                    functools.partial(mark.fn, **own, **{bench.line_arg: line}) for line in lines
                )

    with (
        mock.patch.multiple(triton.testing, do_bench=timed, do_bench_cudagraph=timed),
        mock.patch.object(triton.testing.Mark, "run", report),
    ):
        yield postponed
