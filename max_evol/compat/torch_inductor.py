"""Runs the modules that `torch.compile` writes as ordinary Triton and PyTorch.

Inductor's own runtime compiles a kernel in other processes and launches it from C++, where neither
capture nor the tracer could see it.
"""

import contextlib
import importlib
import linecache
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton

from max_evol.compat import torch_inductor_older


def is_used_by(text: str) -> bool:
    """Return whether a file's text uses Inductor's runtime."""
    names = r"torch\._inductor\.(runtime|async_compile)|_dynamo\.guards\b"
    return bool(re.search(names, text)) or torch_inductor_older.is_used_by(text)


@contextlib.contextmanager
def plain_runtime(text: str) -> Iterator[None]:
    """Give a module of this text, imported in the block, our stand-ins for Inductor's runtime."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime import triton_helpers, triton_heuristics

    is_older = torch_inductor_older.is_used_by(text)
    with (
        mock.patch.multiple(
            torch._C._dynamo.guards,
            assert_size_stride=assert_size_stride,
            assert_alignment=lambda *args: None,
            _empty_strided_cuda=empty_strided_cuda,
            _reinterpret_tensor=reinterpret_tensor,
        ),
        mock.patch.multiple(AsyncCompile, triton=_define, wait=lambda *args: None),
        mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        mock.patch.object(triton_heuristics, "cached_autotune", _autotune),
        torch_inductor_older.old_names() if is_older else contextlib.nullcontext(),
    ):
        yield


def example_arguments(module: ModuleType) -> list[Any] | None:
    """Return the arguments with which a generated module benchmarks its `call`, if it is one."""
    if not (hasattr(module, "call") and hasattr(module, "benchmark_compiled_module")):
        return None
    if hasattr(module, "get_args"):
        return list(module.get_args())
    found: list[Any] = []
    utilities = importlib.import_module("torch._inductor.utils")
    with (
        mock.patch.object(module, "call", found.extend),
        mock.patch.object(utilities, "print_performance", lambda run, *_, **__: run()),
    ):
        module.benchmark_compiled_module()
    return found


def assert_size_stride(
    tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], operation: str = ""
) -> None:
    torch._check(tensor.dim() == len(sizes), lambda: "the module was compiled for another rank")
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        torch._check(tensor.size(axis) == size, lambda: "the module was compiled for other sizes")
        if size != 1:
            torch._check(tensor.stride(axis) == stride, lambda: "the module needs other strides")


def empty_strided_cuda(sizes: Sequence[int], strides: Sequence[int], dtype: Any) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def reinterpret_tensor(
    tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int = 0
) -> torch.Tensor:
    """Return a view of a tensor's memory, as a reshape and a transpose where it is one."""
    order = sorted(range(len(sizes)), key=lambda axis: -strides[axis])
    stored = [sizes[axis] for axis in order]
    steps = (
        strides[axis] == math.prod(stored[at + 1 :]) or sizes[axis] == 1
        for at, axis in enumerate(order)
    )
    if offset == 0 and tensor.is_contiguous() and tensor.numel() == math.prod(sizes) and all(steps):
        view = tensor.view(stored)
        return view if order == sorted(order) else view.permute([*map(order.index, sorted(order))])
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)


def operator_body(operator: str | None) -> Callable[..., Any] | None:
    """Return one of Inductor's own operators in plain PyTorch."""
    return reinterpret_tensor if operator == "inductor::_reinterpret_tensor" else None


def _define(compiler: object, name: str, source: str, device_str: str = "cuda") -> object:
    """Run a kernel's text. It keeps its lines in the file that holds it as a string."""
    file = sys._getframe(1).f_code.co_filename
    before, found, _ = "".join(linecache.getlines(file)).partition(source)
    if not found:
        file, before = f"{file}.{name}", ""
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {"__name__": f"_inductor_{name}", "__file__": file}
    exec(compile("\n" * before.count("\n") + source, file, "exec", dont_inherit=True), scope)
    return scope[name]


def _autotune(
    size_hints: object, configs: list[Any], triton_meta: Any, *_: Any, **options: Any
) -> Callable[[Any], object]:
    return lambda function: _Kernel(function, configs, triton_meta, options["inductor_meta"] or {})


class _Kernel:
    """A kernel with the configs and the grid that Inductor gives it, under Triton's autotuner."""

    def __init__(self, function: Any, configs: list[Any], triton_meta: Any, meta: Any) -> None:
        from torch._inductor.runtime import triton_heuristics

        for config in configs:
            config.kwargs = {n: v for n, v in config.kwargs.items() if n in function.arg_names}
        configs = triton_heuristics.unique_configs(configs)
        symbols = {name: name for name in configs[0].kwargs}
        if meta["grid_type"] not in ("Grid1D", "Grid2D", "Grid3D", "FixedGrid"):
            configs, symbols = configs[:1], configs[0].kwargs  # these compute with the values

        class Grid(getattr(triton_heuristics, meta["grid_type"])):  # type: ignore[misc]
            def ceildiv(self, count: object, block: object) -> object:
                return count if block in (None, 1) else f"cdiv({count}, {block})"

        self._grid = Grid(inductor_meta=meta)
        self._grid.generate(symbols)
        self._extra = list(meta.get("extra_launcher_args", ()))
        self._parameters = [p for p in function.params if p.name not in symbols]
        self._constants = triton_meta.get("constants", {})
        written = [*meta.get("mutated_arg_names", ()), *triton_meta.get("restore_value", ())]
        zeroed = triton_meta.get("reset_to_zero")
        self.fn = triton.autotune(configs, [], reset_to_zero=zeroed, restore_value=written)(
            function
        )

    def run(self, *args: Any, stream: object = None, **kwargs: Any) -> None:
        takes_all = len(args) == len(self._parameters) + len(self._extra)
        names = [p.name for p in self._parameters if takes_all or not p.is_constexpr]
        given = dict(zip([*names, *self._extra], args, strict=False)) | kwargs
        known = self._constants | given

        def grid(meta: dict[str, Any]) -> tuple[int, ...]:
            sizes = list(self._grid.eval_slow({**meta, **given, "cdiv": triton.cdiv}))
            while len(sizes) > 1 and type(sizes[-1]) is int and sizes[-1] == 1:
                sizes.pop()
            return tuple(sizes)

        self.fn[grid](**{p.name: known[p.name] for p in self._parameters if p.name in known})
