"""The source's answer to some inputs: its values, which of them count, and how exact they are."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from max_evol.capture import tensors
from max_evol.capture.call import CallInputs, CallResult, call
from max_evol.capture.cuda_shim import has_gpu
from max_evol.capture.host import MAX_CPU_ELEMENTS, too_large
from max_evol.capture.launch import Launches
from max_evol.capture.load import Loaded
from max_evol.capture.spec import refusal
from max_evol.capture.ttir import formats
from max_evol.capture.ttir.coverage import CoverageRecorder
from max_evol.capture.ttir.evaluator import MAX_WORK
from max_evol.capture.ttir.facts import PRECISIONS
from max_evol.capture.ttir.guards import Guard
from max_evol.capture.ttir.races import Place, RaceDetector
from max_evol.capture.ttir.state import Mode
from max_evol.compat import triton_runtime
from max_evol.failure import FailureError

type ElementMasks = dict[str, torch.Tensor]

_MOST_DISPUTED = 0.01


@dataclass
class ReferenceRun:
    """The runs of the source on one set of inputs.

    Each is made when it is first needed, so that a rejected variation costs little.
    """

    loaded: Loaded
    inputs: CallInputs
    budget: int | None  # None: on the GPU alone, without the evaluator and its check of bounds
    _coverage: CoverageRecorder = field(default_factory=CoverageRecorder, init=False)

    def run(self, mode: Mode, choice: int = 0, **observers: Any) -> CallResult:
        """Call the source in this mode, with each autotuner's config number `choice`."""
        launches = Launches(mode, self.budget is None, self.budget or 0, choice, **observers)
        return call(self.loaded, self.inputs, launches)

    @functools.cached_property
    def first(self) -> CallResult:
        """The ordinary run, in the evaluator unless there is no budget for it."""
        return self.run(Mode(), coverage=self._coverage)

    @property
    def coverage(self) -> CoverageRecorder:
        """What the ordinary run reached."""
        _ = self.first
        return self._coverage

    @functools.cached_property
    def guards(self) -> list[Guard]:
        """The guards of the kernels that the evaluator ran, and those of their launcher."""
        kernels = {id(kernel): kernel for kernel in self.first.launches.kernels if self.budget}
        own = (guard for kernel in kernels.values() for guard in kernel.guards.values())
        return [*own, *self._coverage.host_guards.values()] if kernels else []

    @functools.cached_property
    def races(self) -> set[Place]:
        """The lines of the stores to an element that another program also loads or stores."""
        detector = RaceDetector()
        self.run(Mode(), races=detector)
        return detector.places

    @functools.cached_property
    def contrary(self) -> CallResult:
        """The run in which whatever Triton leaves open goes the other way."""
        return self.run(Mode(contrary=True))

    @functools.cached_property
    def answer(self) -> CallResult:
        """The run whose outputs a port must match: the GPU's, where there is one."""
        if self.budget is None or not has_gpu():
            return self.first
        compile_together([self])
        return call(self.loaded, self.inputs, Launches(compiled=True))

    @functools.cached_property
    def operations(self) -> frozenset[str]:
        return frozenset().union(*(kernel.operations for kernel in self.first.launches.kernels))

    @functools.cached_property
    def precision(self) -> str:
        """The narrowest float format that the kernels round to."""
        used = frozenset().union(*(kernel.precisions for kernel in self.first.launches.kernels))
        return next((name for name in PRECISIONS if name in used), "float32")

    @functools.cached_property
    def undefined(self) -> ElementMasks:
        """The elements that depend on uninitialised memory, or on an order that is left open."""
        if self.first.tree != self.contrary.tree:
            message = "the shapes or numbers that the source returns change from run to run"
            raise refusal("source", message, self.loaded.file)
        repeatable = not has_gpu() or (self.budget is not None and not self._host_adds_atomically())
        return differences(self.first, self.contrary, exact=repeatable)

    @functools.cached_property
    def precise(self) -> dict[str, np.ndarray]:
        """The float outputs of a run in float64, or none if that cannot be trusted."""
        # A tolerance must not grow because the evaluator is wrong.
        if self.budget is None or self.disputed() > _MOST_DISPUTED:
            return {}
        run = self.run(Mode(precise=True))
        if run.tree != self.first.tree:
            return {}
        floats = {key: tensor for key, tensor in run.outputs.items() if tensor.is_floating_point()}
        return {key: _unrounded(tensor, run.launches) for key, tensor in floats.items()}

    def disputed(self) -> float:
        """Return the largest share of a float output on which the evaluator and GPU disagree."""
        if self.answer is self.first:
            return 0.0
        if self.answer.tree != self.first.tree:
            return 1.0
        masks = differences(self.first, self.answer, exact=False)
        masks |= {key: masks[key] & ~self.undefined[key] for key in masks.keys() & self.undefined}
        floats = (key for key in masks if self.first.outputs[key].is_floating_point())
        return max((float(masks[key].float().mean()) for key in floats), default=0.0)

    def unread(self) -> set[int]:
        """Return the inputs, by position, that kernels read only in part."""
        partial = set()
        for i, tensor in enumerate(self.contrary.inputs):
            buffer = self.contrary.launches.buffer(tensor)
            if buffer and buffer.seen is not None:
                count = np.count_nonzero(buffer.seen) // tensor.element_size()
                partial |= {i} if 0 < count < tensor.numel() else set()
        return partial

    def unread_elements(self, at: int) -> torch.Tensor:
        """Return which elements no kernel reads, of the contiguous input at this position."""
        given, buffer = (
            self.inputs.tensors()[at],
            self.contrary.launches.buffer(self.contrary.inputs[at]),
        )
        if not buffer or buffer.seen is None:
            return torch.ones_like(given, dtype=torch.bool)
        by_element = np.resize(buffer.seen, (*given.shape, given.element_size()))
        return torch.from_numpy(~by_element.any(-1)).to(given.device)

    def shares_read(self) -> list[float]:
        """Return the share that kernels read of each buffer, the launcher's own copies too."""
        seen = (buffer.seen for _, buffer in self.contrary.launches.buffers.values())
        return [np.count_nonzero(s) / s.size if s is not None and s.size else 0.0 for s in seen]

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the contents of the reference file."""
        arrays = {key: tensors.to_numpy(tensor) for key, tensor in self.answer.outputs.items()}
        arrays |= {f"{key}.precise": values for key, values in self.precise.items()}
        masks = self.undefined.items()
        return arrays | {f"{key}.defined": tensors.to_numpy(~mask) for key, mask in masks}

    def _host_adds_atomically(self) -> bool:
        return any(name.startswith(("index_", "scatter")) for name in self.first.host_operations)


def compile_together(runs: Iterable[ReferenceRun]) -> None:
    """Have Triton compile side by side what these runs will launch on the GPU, if there is one."""
    calls: dict[int, triton_runtime.KernelCall] = {}
    for run in (run for run in runs if run.budget and has_gpu()):
        with contextlib.suppress(FailureError):  # whoever needs the run meets it again
            calls |= run.first.launches.calls
    triton_runtime.compile_together([*calls.values()])


def required(loaded: Loaded, inputs: CallInputs) -> ReferenceRun:
    """Run the source on inputs that the user gave.

    A GPU takes over what the evaluator cannot do.
    """
    if not has_gpu() and inputs.elements() > MAX_CPU_ELEMENTS:
        raise too_large(inputs.elements())
    reference = ReferenceRun(loaded, inputs, MAX_WORK // 10 if has_gpu() else MAX_WORK)
    try:
        _ = reference.first
    except FailureError as error:
        if not (has_gpu() and error.failure.kind in ("unsupported", "limit")):
            raise
        return ReferenceRun(loaded, inputs, None)
    return reference


def differences(
    one: CallResult, other: CallResult, exact: bool, share: float = 0.25
) -> ElementMasks:
    """Return where two runs differ, by output.

    Unless `exact`, only by more than a `share` of an element's size and the mean size together.
    """
    masks = {}
    for key, a in one.outputs.items():
        b = other.outputs[key]
        if a.element_size() == 1 and a.is_floating_point():
            a, b = a.float(), b.float()
        differs = (a != b) & ~(a.isnan() & b.isnan())
        if not exact and a.is_floating_point() and differs.any():
            size = a.float().abs().nan_to_num(0, 0, 0)
            differs &= ~((a.float() - b.float()).abs() <= (size + size.mean()) * share)
        if differs.any():
            masks[key] = differs
    return masks


def _unrounded(tensor: torch.Tensor, launches: Launches) -> np.ndarray:
    values = tensors.to_numpy(tensor)
    buffer = launches.buffer(tensor)
    if buffer and buffer.exact and formats.STORAGE[buffer.exact[0]] == values.dtype:
        buffer.data = tensors.storage_bytes(tensor).cpu().numpy()
        buffer.refresh()
        exact = torch.from_numpy(buffer.exact[1])
        values = exact.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).numpy()
    with np.errstate(over="ignore"):
        return values.astype(np.float64 if tensor.element_size() >= 4 else np.float32)
