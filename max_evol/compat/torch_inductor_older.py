"""The names that modules from `torch.compile` of PyTorch 2.1 to 2.6 import, and later ones lack.

Such a module passes each launch its grid, and leaves the block sizes to the kernel's decorator.
"""

import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import triton

_DECORATORS = ("pointwise", "reduction", "persistent_reduction", "template", "foreach")
_RARE_GRIDS = ("split_scan_grid", "grid_combo_kernels", "cooperative_reduction_grid")
_LARGEST_BLOCK = 1024  # a kernel leaves out a mask only if its size is a multiple of this
_SQUARE_BLOCK = 32


def is_used_by(text: str) -> bool:
    """Return whether a file's text imports what only those releases have."""
    moved = r"torch\._inductor(\.| import )triton_(helpers|heuristics)"
    return bool(re.search(rf"{moved}|triton_heuristics import (\([^)]*|.*)\bgrid\b", text))


@contextlib.contextmanager
def old_names() -> Iterator[None]:
    """Let a module that is imported in this block find what those releases had."""
    from torch._inductor import codecache, ir, utils
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime import hints, triton_helpers, triton_heuristics

    importlib.import_module("torch._inductor.select_algorithm")  # while it gets the real names
    heuristics = {
        **dict.fromkeys(_DECORATORS, _decorator),
        **dict.fromkeys(_RARE_GRIDS, _unknown_grid),
        "AutotuneHint": hints.AutotuneHint,
        "grid": grid,
    }
    modules = {"triton_helpers": triton_helpers, "triton_heuristics": triton_heuristics}
    names: dict[tuple[Any, str], object] = {
        (codecache, "AsyncCompile"): AsyncCompile,
        (ir, "ReductionHint"): hints.ReductionHint,
        (ir, "TileHint"): hints.TileHint,
        (utils, "instance_descriptor"): _ignored,
        (hints, "instance_descriptor"): _ignored,
        (hints, "DeviceProperties"): _ignored,
        (triton.compiler.compiler, "AttrsDescriptor"): mock.Mock(),
    }
    names |= {(triton_heuristics, name): value for name, value in heuristics.items()}
    names |= {(torch._inductor, name): module for name, module in modules.items()}
    with contextlib.ExitStack() as stack:
        for (owner, name), value in names.items():
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        for name, module in modules.items():
            sys.modules[f"torch._inductor.{name}"] = module
            stack.callback(sys.modules.pop, f"torch._inductor.{name}")
        yield


def grid(*sizes: Any) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    """Return the grid that covers these sizes, of which the last is along x."""
    axes = list(zip(reversed(sizes), ("XBLOCK", "YBLOCK", "ZBLOCK"), strict=False))
    return lambda meta: tuple(triton.cdiv(size, meta.get(block, 1)) for size, block in axes)


class _OlderKernel:
    """A kernel with block sizes that suit the sizes which its decorator is told."""

    def __init__(self, function: Any, hints: Any, options: Mapping[str, Any]) -> None:
        blocks = [name for name in function.arg_names if re.fullmatch("[XYZR]BLOCK", name)]
        sizes = list(hints.values() if isinstance(hints, dict) else hints)
        reduces = any(name.startswith("rnumel") for name in function.arg_names)
        most = _SQUARE_BLOCK if "YBLOCK" in blocks else 1 if reduces else _LARGEST_BLOCK
        chosen = {
            name: min(sizes[-1], _LARGEST_BLOCK) if name == "RBLOCK" else min(max(sizes), most)
            for name in blocks
        }
        launch = {name: options[name] for name in ("num_warps", "num_stages") if name in options}
        self.fn = triton.autotune([triton.Config(chosen, **launch)], [])(function)

    def run(self, *args: Any, grid: Any, stream: object = None) -> None:
        self.fn[grid](*args)


def _decorator(size_hints: Any = (), **options: Any) -> Callable[[Any], _OlderKernel]:
    return lambda function: _OlderKernel(function, size_hints, options)


def _ignored(*args: object, **kwargs: object) -> None:
    return None


def _unknown_grid(*args: object, **kwargs: object) -> None:
    raise ImportError("this grid of torch._inductor is no longer known")
