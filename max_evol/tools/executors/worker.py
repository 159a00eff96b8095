"""A warm subprocess that runs functions by name, within limits, and is replaced when it dies."""

import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, overload

from max_evol import wire
from max_evol.failure import Failure, FailureError, Step
from max_evol.tools.executors.environment import Role
from max_evol.tools.executors.process import Limits, LostError, Process
from max_evol.tools.executors.serve import WorkerReply, WorkerRequest

__all__ = ["Limits", "Worker"]

# Importing the libraries is not charged to a call's own time limit.
_START_SECONDS = 300.0


class Worker:
    """A handle on a worker's process, which is started when it is first needed."""

    def __init__(self, role: Role, scratch: Path, *, limits: Limits | None = None) -> None:
        self.role = role
        self.scratch = scratch.resolve()
        self.limits = limits or Limits()
        self._hidden: list[str] = []
        self._process: Process | None = None
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int | None:
        """The leader of the worker's process group, while there is one."""
        return self._process.pid if self._process else None

    def start(self) -> Self:
        """Begins importing the role's libraries, and returns at once."""
        with self._lock:
            self._running()
        return self

    def close(self) -> None:
        """Ends the process and everything that it started. A later call starts another."""
        process, self._process = self._process, None
        if process:
            process.end()

    def restrict(self, memory: int) -> None:
        """Lowers the memory limit, without ending the process."""
        self.limits = replace(self.limits, memory=min(memory, self.limits.memory))
        if process := self._process:
            process.limits = self.limits

    def refresh(self) -> None:
        """Replaces a process that has grown, so that no job is blamed for what others left."""
        with self._lock:
            if self._process and self._process.resident > self.limits.memory / 2:
                self.close()

    def hide(self, folders: Iterable[Path]) -> set[str]:
        """Makes existing folders look empty from now on. Returns the protections in force."""
        with self._lock:
            new = sorted({os.path.realpath(folder) for folder in folders} - set(self._hidden))
            try:
                process = self._running()
                self._hidden += new
                return process.hide(new, _START_SECONDS)
            except LostError as lost:
                raise self._lose(lost, "compile") from None

    @overload
    def call[T](
        self, target: str, result: type[T], *args: object, step: Step, timeout: float | None = None
    ) -> T: ...

    @overload
    def call(
        self, target: str, result: object, *args: object, step: Step, timeout: float | None = None
    ) -> Any: ...

    def call(
        self, target: str, result: object, *args: object, step: Step, timeout: float | None = None
    ) -> Any:
        """Runs `package.module:function` on `args` in the worker, or raises FailureError."""
        request = wire.dumps(WorkerRequest(target, list(args), step)).encode()
        with self._lock:
            try:
                process = self._running()
                process.wait_until_ready(_START_SECONDS)
                line = process.exchange(request, timeout or self.limits.seconds)
                reply = wire.loads(WorkerReply, line)
                value = None if reply.failure else wire.decode(result, reply.result)
            except LostError as lost:
                raise self._lose(lost, step) from None
            except ValueError as error:
                garbled = LostError("crash", f"gave an answer that cannot be read: {error}")
                raise self._lose(garbled, step) from None
            except BaseException:
                self.close()  # its late answer would be taken for that of the next call
                raise
            if reply.retire:
                self.close()
        if reply.failure:
            raise FailureError(reply.failure)
        return value

    def relay(self, target: str, args: list[Any], step: Step, timeout: float | None) -> Any:
        """`call` for a caller on another machine, which decodes the result itself."""
        return self.call(target, Any, *args, step=step, timeout=timeout)

    def _running(self) -> Process:
        """Return the live process, or a new one. Another thread may close either at any time."""
        if (process := self._process) and process.alive:
            return process
        self.close()
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
            process = self._process = Process(self.role, self.scratch, self.limits)
        except OSError as error:
            message = f"cannot start a worker in {self.scratch}: {error.strerror}"
            step: Step = "capture" if self.role == "source" else "compile"
            raise FailureError(Failure(step, "unavailable", message)) from None
        if self._hidden:
            process.hide(self._hidden, _START_SECONDS)
        return process

    def _lose(self, lost: LostError, step: Step) -> FailureError:
        process = self._process
        self.close()
        printed = process.output if process else ""
        subject = "the worker" if self.role == "plain" else f"the {self.role}"
        evidence = {"output": printed} if printed else {}
        return FailureError(Failure(step, lost.kind, f"{subject} {lost}", evidence=evidence))
