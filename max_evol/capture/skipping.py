"""Lets the user's own script or command go on past a launch that the evaluator cannot run."""

import contextlib
import gc
import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from max_evol.capture import tensors
from max_evol.capture.launch import Launches, intercepted
from max_evol.compat import triton_runtime
from max_evol.failure import Failure, FailureError

MAX_LAUNCH_WORK = 3 * 10**8  # element operations, past which a test's or a command's is left out
_WORTH_A_COLLECTION = 1 << 22  # elements


@dataclass
class LaunchSkipper:
    """Runs launches in the evaluator. The outputs of one that is left out have only shapes."""

    work: int = 0
    count: int = 0  # of the launches that were left out
    reasons: dict[str, Failure] = field(default_factory=dict)  # the first, by kernel
    _launches: Launches = field(default_factory=Launches)
    _too_large: dict[object, int] = field(default_factory=dict)  # the fewest elements that were

    def intercepting(self) -> contextlib.AbstractContextManager[None]:
        return intercepted(self._launches)

    def run(self, kernel: Any, launch: Any, budget: int, kinds: Container[str]) -> object:
        """Run a launch, or leave it out if it fails in one of these ways or has no budget."""
        size = sum(tensor.numel() for tensor in tensors.within((launch.args, launch.keywords)))
        self._launches.budget = budget
        try:
            if budget > 0 and size < self._too_large.get(kernel.fn, math.inf):
                return launch()
        except FailureError as error:
            if error.failure.kind not in kinds:
                raise
            self.reasons.setdefault(kernel.__name__, error.failure)
            if error.failure.kind == "limit":
                self._too_large[kernel.fn] = size
        finally:  # or it would hold every tensor of the run
            self.work += self._launches.work
            vars(self._launches).update(vars(Launches()))
            if size > _WORTH_A_COLLECTION:  # an evaluator refers to itself, and to its tensors
                gc.collect()
        self.count += 1
        return triton_runtime.StandIn(kernel, launch.keywords)
