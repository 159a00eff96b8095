"""Where a source's inputs come from: a case file's functions, or `--input` texts."""

import contextlib
import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from max_evol.capture import arguments, recorded_examples, sparse, tensors
from max_evol.capture.call import CallInputs
from max_evol.capture.cuda_shim import has_gpu, on_device
from max_evol.capture.host import ShapesOnly, SizeLimit
from max_evol.capture.launch import Launches, intercepted
from max_evol.capture.literals import SizeLiterals
from max_evol.capture.load import Loaded
from max_evol.capture.recorded_values import SMALLEST_TIED
from max_evol.capture.records import Source
from max_evol.capture.reference import required
from max_evol.capture.spec import TensorSpec, read_source, refusal
from max_evol.capture.user_errors import blamed
from max_evol.failure import FailureError

type InputBuilder = Callable[[], Any]
type Args = tuple[Any, ...]


@dataclass(frozen=True)
class InputFamily:
    """Inputs as a function of some integers, among which are the sizes."""

    values: list[int]
    builder: Callable[[Sequence[int]], InputBuilder]


@dataclass(frozen=True)
class Examples:
    """The ways to build a source's inputs: the example, the benchmark's, and variations."""

    example: InputBuilder
    bench: InputBuilder | None  # it may return several input lists, by name
    given: InputBuilder | None  # returns a list of input lists
    family: Callable[[], InputFamily]


def examples_of(source: Source, loaded: Loaded) -> Examples:
    """Find the builders in `--input` texts, a recording, a script's own calls or a case file."""
    if loaded.recorded and not loaded.calls:
        return _from_recording(loaded)
    if source.function is not None:
        return _from_texts(source, loaded)
    if loaded.calls:
        first, *others = loaded.calls
        bench = recorded_examples.to_tune_for(loaded)
        return Examples(
            lambda: first, bench, lambda: others, lambda: stretched(first, fixed_sizes(loaded))
        )
    module = loaded.module

    def family() -> InputFamily:
        literals = SizeLiterals(module, read_source(Path(loaded.file)), fixed_sizes(loaded))
        return InputFamily(literals.values, literals.builder)

    optional = (getattr(module, name, None) for name in ("get_bench_inputs", "get_check_inputs"))
    return Examples(module.get_inputs, next(optional), next(optional), family)


def fixed_sizes(loaded: Loaded) -> set[int]:
    """Return the sizes that the model was built for."""
    sizes = {size for tensor in loaded.parameters.values() for size in tensor.shape}
    modules = loaded.call.modules() if isinstance(loaded.call, torch.nn.Module) else ()
    attributes = [value for module in modules for value in vars(module).values()]
    sizes |= {size for tensor in tensors.within(attributes) for size in tensor.shape}
    return sizes | {value for value in attributes if type(value) is int}


def build(builder: InputBuilder, seed: int, file: str, *modes: Any) -> Args:
    """Run the user's builder, replayably."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    name = getattr(builder, "__name__", "")
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            blamed(f"{name}()" if name.startswith("get_") else "making inputs", file)
        )
        stack.enter_context(on_device())
        stack.enter_context(intercepted(Launches(compiled=has_gpu())))
        for mode in modes or ([] if has_gpu() else [SizeLimit()]):
            stack.enter_context(mode)
        return as_arguments(builder(), file)


def as_arguments(values: Any, file: str) -> Args:
    """Return what a builder made as a tuple of arguments, with sparse tensors split up."""
    if isinstance(values, torch.Tensor):
        values = (values,)
    if not isinstance(values, list | tuple):
        message = f"the inputs must be a list of arguments, not {type(values).__name__}"
        raise refusal("source", message, file)
    return sparse.split(tuple(values))


def shapes_only(builder: InputBuilder, seed: int, file: str) -> Args:
    """Return the inputs, of which the large ones have no data."""
    with contextlib.suppress(FailureError):
        return build(builder, seed, file, ShapesOnly(1 << 18))
    return build(builder, seed, file, ShapesOnly(1 << 23))


def _from_recording(loaded: Loaded) -> Examples:
    parameters = {name: tensor.detach() for name, tensor in loaded.parameters.items()}

    def run(builder: InputBuilder) -> object:
        return required(loaded, CallInputs(build(builder, 0, loaded.file), parameters))

    (first, *others), bench = recorded_examples.chosen(loaded, fixed_sizes(loaded), run)

    def builder(values: Sequence[int]) -> InputBuilder:
        return replace(first, sizes=dict(zip(first.sizes, values, strict=True)))

    family = InputFamily(list(first.sizes.values()), builder)
    return Examples(first, bench, lambda: [make() for make in others], lambda: family)


def _from_texts(source: Source, loaded: Loaded) -> Examples:
    if not source.inputs:  # which is right only if the launcher takes none
        arguments.arranged(loaded.call, loaded.name, (), ())
    specs = loaded.specs
    sizes = sorted({size for spec in specs for size in getattr(spec, "shape", ()) if size > 1})

    def builder(values: Sequence[int]) -> InputBuilder:
        new = dict(zip(sizes, values, strict=True))
        return functools.partial(_draw_all, [_resized(spec, new) for spec in specs])

    def draw_bench() -> dict[str, list[object]]:
        return {f"size{n}": _draw_all([*each]) for n, each in enumerate(loaded.bench_specs, 1)}

    bench = draw_bench if loaded.bench_specs else None
    return Examples(builder(sizes), bench, None, lambda: InputFamily(sizes, builder))


def _resized(spec: object, new: dict[int, int]) -> object:
    if not isinstance(spec, TensorSpec):
        return new.get(spec, spec) if type(spec) is int and spec >= SMALLEST_TIED else spec
    bounds = spec.bounds
    if bounds and "int" in spec.dtype:  # indices into a size, or lengths up to it
        low, high = map(int, bounds)
        high = new[high + 1] - 1 if high + 1 in new else new.get(high, high)
        bounds = min(low, high), high
    return replace(spec, shape=tuple(new.get(size, size) for size in spec.shape), bounds=bounds)


def _draw_all(specs: list[object]) -> list[object]:
    shapes = [spec.shape for spec in specs if isinstance(spec, TensorSpec)]
    # Wide integers are mostly indices, and these are valid along any axis of any argument.
    indices = min((size for shape in shapes for size in shape if size > 1), default=2)
    return [_draw(spec, indices) if isinstance(spec, TensorSpec) else spec for spec in specs]


def _draw(spec: TensorSpec, indices: int) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype)
    if dtype.is_floating_point:
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        if spec.bounds is None:
            return torch.randn(spec.shape, dtype=wide).to(dtype)
        return torch.empty(spec.shape, dtype=wide).uniform_(*spec.bounds).to(dtype)
    default = (0, 1 if dtype == torch.bool else indices - 1)
    if dtype in (torch.int8, torch.uint8):
        default = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    low, high = (min(int(end), 2**63 - 2) for end in spec.bounds or default)
    return torch.randint(low, high + 1, spec.shape).to(dtype)


def stretched(example: Args, fixed: set[int]) -> InputFamily:
    """Return a family that repeats or skips the example's rows and columns.

    It serves for inputs that cannot be built again.
    """
    found = [tensor for tensor in tensors.within(example) if tensor.dim()]
    sizes = sorted({size for tensor in found for size in tensor.shape if size > 1} - fixed)
    # The leading size is a batch even where it happens to equal one of the model's.
    batch = found[0].shape[0] if found and found[0].dim() > 1 else None
    sizes += [batch] if batch and batch not in sizes else []

    def builder(values: Sequence[int]) -> InputBuilder:
        new = dict(zip(sizes, values, strict=True))

        def stretch(tensor: torch.Tensor) -> torch.Tensor:
            for axis, size in enumerate(tensor.shape):
                leading = axis == 0 and tensor.dim() == found[0].dim()
                if size in new and (leading or (size > 1 and size not in fixed)):
                    rows = torch.linspace(0, size - 1, new[size], device=tensor.device)
                    tensor = tensor.index_select(axis, rows.round().long())
            return jittered(tensor)

        def make() -> list[object]:
            tied = {size: new[size] for size in new.keys() - fixed}
            return [_resized(tensors.mapped(stretch, arg), tied) for arg in example]

        return make

    return InputFamily(sizes, builder)


def jittered(tensor: torch.Tensor) -> torch.Tensor:
    """Return other floats of the same signs and sizes. Zeros, like a new bias, become small."""
    if not tensor.is_floating_point():
        return tensor
    noise = torch.rand(tensor.shape, device=tensor.device)
    wide = tensor.detach().double()
    return tensors.like(tensor, wide * (1 - noise / 2) if wide.any() else noise / 2)
