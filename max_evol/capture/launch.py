"""Intercepts Triton launches, to record them and to run them in the evaluator or on the GPU."""

import contextlib
import functools
import math
import operator
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from max_evol.capture import address_tables, keywords, sparse, tensors
from max_evol.capture.cuda_shim import has_gpu
from max_evol.capture.host_guards import HostGuards
from max_evol.capture.ttir.build import BoundKernel, bind
from max_evol.capture.ttir.coverage import CoverageRecorder
from max_evol.capture.ttir.evaluator import MAX_WORK, TtirEvaluator
from max_evol.capture.ttir.facts import TtirKernel
from max_evol.capture.ttir.memory import Allocation, Memory
from max_evol.capture.ttir.races import RaceDetector
from max_evol.capture.ttir.state import Mode
from max_evol.capture.user_errors import is_users
from max_evol.compat import torch_addresses, triton_runtime
from max_evol.compat.torch_autograd import function_apply
from max_evol.compat.triton_compiler import UNFIT_CONFIG_ERRORS
from max_evol.compat.triton_runtime import KernelCall, StandIn, TensorWrapper

_GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass
class Launches:
    """How to run the launches of one call, and then what they did."""

    mode: Mode = field(default_factory=Mode)
    compiled: bool = False
    budget: int = MAX_WORK
    choice: int = 0  # which of `_representatives` an autotuner takes
    coverage: CoverageRecorder | None = None
    races: RaceDetector | None = None
    skipped: bool = False  # only the launcher's own code runs
    choices: int = 1
    work: int = 0
    programs: int = 0  # that the evaluator ran
    kernels: list[TtirKernel] = field(default_factory=list)
    calls: dict[int, KernelCall] = field(default_factory=dict)  # an evaluated one for each kernel
    launchers: list[str] = field(default_factory=list)  # the outermost first
    differentiable: bool = False  # a kernel was launched by a `torch.autograd.Function`
    written: set[int] = field(default_factory=set)  # storages, by address
    unwritten: dict[int, object] = field(default_factory=dict)  # those still as `empty` made them
    # Each holds its tensor, so that no other storage can take the address.
    buffers: dict[int, tuple[torch.Tensor, Allocation]] = field(default_factory=dict)

    def buffer(self, tensor: torch.Tensor) -> Allocation | None:
        """Return the evaluator's view of a tensor's storage, if a launch or a sum has used it."""
        return self.buffers.get(tensors.storage_id(tensor), (None, None))[1]


@contextlib.contextmanager
def intercepted(launches: Launches) -> Iterator[None]:
    """Run and record every Triton launch of a block as `launches` says."""

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> object:
        return _launch(launches, function, args, kwargs, None if warmup else grid)

    def tune(tuner: Any, *args: Any, **kwargs: Any) -> object:
        return _tune(launches, tuner, args, kwargs)

    guards = HostGuards(launches.coverage) if launches.coverage else contextlib.nullcontext()
    with triton_runtime.replacing_launches(run, tune), torch_addresses.watching(), guards:
        yield


def _tune(launches: Launches, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Take a config without timing any. Timing would repeat in-place updates."""
    named = dict(zip(tuner.arg_names, args, strict=False))
    configs = triton_runtime.pruned_configs(tuner, named, kwargs)
    preferred = _representatives(configs)
    launches.choices = max(launches.choices, len(preferred))
    pending = [*reversed(configs), preferred[launches.choice % len(preferred)]]
    # Triton resets these after tuning and never again, so a source can count on zeros only where
    # it has put nothing else.
    for name in tuner.reset_to_zero:
        tensor = _tensor((named | kwargs).get(name))
        if tensor is not None and tensors.storage_id(tensor) in launches.unwritten:
            tensor.zero_()
    while True:
        config = pending.pop()
        triton_runtime.choose_config(tuner, config, named | kwargs)
        try:
            return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        except Exception as error:
            if not (pending and _is_unfit(error)):
                raise


def _representatives(configs: list[Any]) -> list[Any]:
    """Return the first config, then one with the largest value of each tuned parameter."""
    chosen = [configs[0]]
    for name, value in configs[0].kwargs.items():
        if isinstance(value, int):
            chosen.append(max([*chosen, *configs], key=lambda config: config.kwargs.get(name, 0)))
    return list({id(config): config for config in chosen}.values())


def _is_unfit(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, UNFIT_CONFIG_ERRORS) or _is_unfit(error.__cause__)
    )


def _launch(
    launches: Launches, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any
) -> object:
    result: object = StandIn(function, kwargs)
    if launches.skipped:
        return result
    bound = bind(function, args, kwargs)
    if grid is None:
        return result
    if launches.compiled:
        result = triton_runtime.compiled_run(function, *args, grid=grid, warmup=False, **kwargs)
    else:
        for hook in function.pre_run_hooks:
            hook(*args, **kwargs)
        extents = _extents(grid(bound.named) if callable(grid) else grid)
        with tensors.unobserved():
            _evaluate(launches, bound, extents)
        if has_gpu():
            triton_runtime.read_globals(function)
        launches.calls.setdefault(id(bound.kernel), KernelCall(function, args, kwargs))
    launches.kernels.append(bound.kernel)
    if launches.coverage:
        floats = (value for _, value in bound.arguments if isinstance(value, float))
        launches.coverage.constants.update(bound.kernel.constants, floats)
    launches.launchers += _callers()
    launches.differentiable |= _in_autograd_function()
    stored_to = [_tensor(bound.arguments[i][1]) for i in bound.kernel.written]
    for at, is_written in address_tables.used_by(bound.kernel).items():
        if is_written and (table := _tensor(bound.arguments[at][1])) is not None:
            with tensors.unobserved():
                stored_to += [target for target, _ in address_tables.targets(table)]
    for storage in {tensors.storage_id(found) for found in stored_to if found is not None}:
        launches.written.add(storage)
        launches.unwritten.pop(storage, None)
    return result


def _extents(grid: Any) -> tuple[int, int, int]:
    x, y, z = (*map(operator.index, grid), 1, 1)[:3]
    if not all(0 <= size <= most for size, most in zip((x, y, z), _GRID_LIMITS, strict=True)):
        raise ValueError(f"CUDA cannot launch a grid of {(x, y, z)}")
    return x, y, z


def _tensor(value: object) -> torch.Tensor | None:
    while isinstance(value, TensorWrapper | TensorDescriptor):
        value = value.base
    return value if isinstance(value, torch.Tensor) else None


def _evaluate(launches: Launches, bound: BoundKernel, grid: tuple[int, int, int]) -> None:
    memory = Memory(launches.mode.precise)
    mapped: dict[int, tuple[torch.Tensor, Allocation]] = {}

    def address(name: str, tensor: torch.Tensor) -> int:
        key = tensors.storage_id(tensor)
        if key not in mapped:
            mapped[key] = launches.buffers[key] = tensor, _map(launches, name, tensor)
        return memory.address(mapped[key][1])

    values = []
    tables = address_tables.used_by(bound.kernel).keys() - bound.kernel.written
    for at, (name, value) in enumerate(bound.arguments):
        tensor = _tensor(value)
        if tensor is None:
            values.append(np.array([value]))
            continue
        if at in tables and any(address_tables.targets(tensor)):
            listed = functools.partial(address, f"a tensor that {name} lists")
            start = memory.address(Allocation(name, address_tables.relocated(tensor, listed)))
        else:
            start = address(name, tensor)
        fields = [start + tensor.storage_offset() * tensor.element_size()]
        if isinstance(value, TensorDescriptor):
            fields += [value.padding == "nan", *value.shape, *value.strides]
            fields += [0] * len(value.shape)
        values.append(np.array([fields] if len(fields) > 1 else fields, np.int64))
    evaluator = TtirEvaluator(
        bound.kernel,
        memory,
        launches.mode,
        launches.budget,
        launches.work,
        launches.coverage,
        launches.races,
    )
    evaluator.run(grid, values)
    launches.work = evaluator.work
    launches.programs += math.prod(grid)
    for tensor, buffer in mapped.values():
        if tensor.is_cuda:
            tensors.storage_bytes(tensor).copy_(torch.from_numpy(buffer.data))


def _map(launches: Launches, name: str, tensor: torch.Tensor) -> Allocation:
    buffer = Allocation(name, tensors.storage_bytes(tensor).cpu().numpy())
    if earlier := launches.buffer(tensor):
        buffer.exact, buffer.seen = earlier.exact, earlier.seen
        buffer.refresh()
    elif launches.mode.contrary:
        buffer.seen = np.zeros(buffer.data.size, np.uint8)
    return buffer


def _callers() -> list[str]:
    names: list[str] = []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not call_source.__code__:
        code = frame.f_code
        if is_users(code.co_filename) and code.co_qualname.isidentifier():
            names.insert(0, code.co_name)
        frame = frame.f_back
    return names


def _in_autograd_function() -> bool:
    apply = function_apply().__code__
    return any(frame.f_code is apply for frame, _ in traceback.walk_stack(sys._getframe()))


def call_source(function: Any, args: tuple[Any, ...]) -> object:
    """Call the source on a case's arguments. Its frame marks where the user's code begins."""
    positional, named = keywords.split(sparse.joined(args))
    return sparse.split(function(*positional, **named))
