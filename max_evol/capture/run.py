"""Captures a source: its calls, their inputs, and the outputs that a port must match."""

import contextlib
import platform
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton

from max_evol.capture import data, tensors
from max_evol.capture.bench_sizes import BenchPicker
from max_evol.capture.call import CallInputs, CallResult
from max_evol.capture.cases import CaseSet, gradient_of, outline, store, with_backward
from max_evol.capture.cuda_shim import has_gpu
from max_evol.capture.dry_run import dry_run
from max_evol.capture.examples import (
    Args,
    InputBuilder,
    as_arguments,
    build,
    examples_of,
    shapes_only,
)
from max_evol.capture.forward_cases import CaseCollector
from max_evol.capture.load import Loaded, load
from max_evol.capture.overlap import Overlap, overlaps
from max_evol.capture.records import Capture, Case, Source
from max_evol.capture.reference import ReferenceRun, differences, required
from max_evol.capture.spec import refusal
from max_evol.failure import FailureError


def capture(source: Source, folder: str, seed: int) -> Capture:
    """Write the cases' data under `folder`. The same seed gives the same cases."""
    threads = torch.get_num_threads()
    # Examples are small, and threads that wait for a busy core cost more than they give.
    torch.set_num_threads(max(1, threads // 4))
    try:
        loaded, root = load(source), Path(folder).resolve()
        found = _capture(source, loaded, root, seed)
        for name, other in loaded.others.items():
            found = _with_launcher(found, name, other, root / f"launcher_{name}", seed)
        return found
    finally:
        torch.set_num_threads(threads)


def _with_launcher(found: Capture, name: str, loaded: Loaded, root: Path, seed: int) -> Capture:
    try:
        other = _capture(found.source, loaded, root, seed)
    except FailureError as error:
        return replace(found, dropped=found.dropped | {name: f"another launcher: {error}"})
    usual = other.operations, other.host_operations

    def renamed(case: Case) -> Case:
        operations = case.operations or usual
        return replace(case, name=f"{case.name}_of_{name}", entry=name, operations=operations)

    sides = (replace(s, cases=tuple(f"{case}_of_{name}" for case in s.cases)) for s in other.sides)
    return replace(
        found,
        sides=(*found.sides, *sides),
        cases=(*found.cases, *map(renamed, other.cases)),
        extents=(*found.extents, *map(renamed, other.extents)),
        kernels=tuple(dict.fromkeys((*found.kernels, *other.kernels))),
        dropped=found.dropped | {f"{key}_of_{name}": why for key, why in other.dropped.items()},
    )


def _capture(source: Source, loaded: Loaded, root: Path, seed: int) -> Capture:
    examples = examples_of(source, loaded)
    parameters = {name: tensor.detach().clone() for name, tensor in loaded.parameters.items()}
    inputs = CallInputs(build(examples.example, seed, loaded.file), parameters)
    outline("example", "example", seed, inputs)  # refuses what no port can take
    generators = _generators()
    example = required(loaded, inputs)
    if generators != _generators() and example.undefined:
        message = (
            "the results depend on Python's or NumPy's random numbers: pass them in, or draw "
            "them with `random.randint(...)` or `torch.rand(...)`, whose numbers the port takes"
        )
        raise refusal("unsupported", message, loaded.file)
    _check(example)
    for args, shared in zip(loaded.calls, loaded.overlaps, strict=True):
        if shared:
            _check_apart(loaded, CallInputs(as_arguments(args, loaded.file), parameters), shared)
    if shared := overlaps(inputs.args, loaded.file):
        _check_apart(loaded, inputs, shared)

    kept = CaseSet(example, root, seed)
    picker = examples.bench and BenchPicker(examples.bench, source.bench_size, loaded.file)
    bench_args = _bench_inputs(picker, seed, loaded.file) if picker else None
    CaseCollector(kept, examples).collect(bench_args)
    bench = _bench(example, bench_args, root, seed) if bench_args else kept.cases[0]
    bench_gradient = _bench_gradient(kept, bench, bench_args) if bench_args else None
    if example.budget is None:
        kept.dropped["bounds"] = "the example ran on the GPU alone, which does not check them"
    if count := sum(int(mask.sum()) for mask in example.undefined.values()):
        kept.dropped["undefined"] = (
            f"{count:,} of the example's output elements are not compared: the source leaves "
            "them uninitialised, or its programs race on them"
        )
    launches = example.first.launches
    return Capture(
        source=source,
        name=loaded.name,
        digest=loaded.digest,
        launchers=tuple(dict.fromkeys(launches.launchers)),
        kernels=tuple(dict.fromkeys(kernel.name for kernel in launches.kernels)),
        cases=tuple(case for case in kept.cases if not case.held_out),
        bench=bench,
        device=torch.cuda.get_device_name() if has_gpu() else "cpu",
        versions={"python": platform.python_version()}
        | {library.__name__: str(library.__version__) for library in (torch, triton, np)},
        operations=tuple(sorted(example.operations)),
        dropped=loaded.left_out | kept.dropped,
        host_operations=tuple(sorted(example.first.host_operations)),
        sides=kept.sides(),
        extents=tuple(case for case in kept.cases if case.held_out),
        bench_gradient=bench_gradient,
        bench_sizes=picker.sizes if picker else (),
    )


def _generators() -> object:
    """Return the state of Python's and NumPy's global random generators."""
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]


def _check(example: ReferenceRun) -> None:
    file, outputs = example.loaded.file, example.first.outputs
    if not example.first.launches.kernels:
        raise refusal("source", "the source runs, but launches no Triton kernel", file)
    if not any(tensor.numel() for tensor in outputs.values()):
        message = "the source returns no data and writes to no argument: there is nothing to check"
        raise refusal("source", message, file)
    if all(key in example.undefined and example.undefined[key].all() for key in outputs):
        message = (
            "every output changes from run to run: it comes from uninitialised memory, from "
            "programs that race, or from a seed such as the time, which you can pass in"
        )
        raise refusal("source", message, file)


def _check_apart(loaded: Loaded, inputs: CallInputs, shared: tuple[Overlap, ...]) -> None:
    """Refuse a call whose results depend on memory that two of its arguments share."""
    apart = required(loaded, inputs).first
    written = [pair for pair in shared if {pair.first, pair.second} & set(apart.written)]
    if not written:
        return

    def results(run: CallResult) -> CallResult:
        values = (*run.returned, *(run.inputs[at] for at in apart.written))
        return replace(run, outputs={str(at): value for at, value in enumerate(values)})

    if all(pair.whole for pair in written):
        aliases = tuple((pair.first, pair.second) for pair in written)
        together = required(loaded, replace(inputs, aliases=aliases)).first
        one, other = results(apart), results(together)
        shapes = [[tensor.shape for tensor in run.outputs.values()] for run in (one, other)]
        if shapes[0] == shapes[1] and not differences(one, other, exact=not has_gpu()):
            return
    message = (
        "two arguments share memory that the call writes, and a port takes separate arrays: "
        "pass a clone, or wrap the call in a function that takes the tensor once"
    )
    raise refusal("unsupported", message, written[0].file, written[0].line)


def _bench_inputs(builder: InputBuilder, seed: int, file: str) -> Args:
    if not has_gpu():
        return shapes_only(builder, seed, file)
    # Drawing them on the CPU takes seconds, but not every builder can do without it.
    with contextlib.suppress(FailureError):
        return build(builder, seed, file, torch.device("cuda"))
    return build(builder, seed, file)


def _bench(example: ReferenceRun, args: Args, folder: Path, seed: int) -> Case:
    inputs = replace(example.inputs, args=args)
    if not has_gpu():
        case, found = outline("bench", "bench", seed, inputs)
        if example.first.host_values.found:
            case = dry_run(example.loaded, inputs, example.first.host_values).added_to(case, {})
        return replace(case, precision=example.precision, tables_file=_tables(found, folder))
    return _on_gpu("bench", example.loaded, inputs, folder, seed)


def _tables(inputs: dict[str, torch.Tensor], folder: Path) -> str | None:
    """Store the index tables, which decide how much work a call is, and return their file."""
    tables = {
        key: tensors.to_numpy(tensor)
        for key, tensor in inputs.items()
        if not (tensor.is_meta or tensor.is_floating_point())
    }
    path = folder / "inputs" / "bench_tables.npz"
    if tables:
        data.save(path, tables)
    return str(path) if tables else None


def _bench_gradient(kept: CaseSet, bench: Case, args: Args) -> Case | None:
    """Return the benchmark's backward pass. Without a GPU, it has only shapes."""
    small = next((case for case in kept.cases if case.gradient), None)
    if small is None:
        return None
    name, example = "gradient_bench", kept.example
    if not has_gpu():
        return replace(bench, name=name, gradient=small.gradient)
    inputs = with_backward(replace(example.inputs, args=args), bench)
    with kept.dropping(name):
        case = _on_gpu(name, example.loaded, inputs, kept.folder, bench.seed)
        return replace(case, gradient=gradient_of(bench, case))
    return None


def _on_gpu(name: str, loaded: Loaded, inputs: CallInputs, folder: Path, seed: int) -> Case:
    try:
        return store(folder, name, "bench", seed, ReferenceRun(loaded, inputs, None))
    finally:
        torch.cuda.empty_cache()
