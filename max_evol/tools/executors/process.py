"""One life of a worker's subprocess, watched for memory and output from outside.

Memory is measured, not capped with an address-space limit: CUDA reserves terabytes of addresses.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from max_evol.failure import Kind
from max_evol.tools.executors.environment import Role, environment

_POLL_SECONDS = 0.05
_RESCAN_SECONDS = 0.5
_KEPT_BYTES = 4000  # of each end of a call's output
_GIB = 1 << 30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _default_memory() -> int:
    total = psutil.virtual_memory().total
    for file in _CONTAINER_LIMITS:  # a container sees all of its host's memory
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(file).read_text()))
    return max(2 * _GIB, min(total // 3, 32 * _GIB))


@dataclass(frozen=True)
class Limits:
    """What a worker may use before it is ended."""

    seconds: float = 300.0  # for a call that names no timeout
    memory: int = field(default_factory=_default_memory)  # resident bytes, children included
    output: int = 64 << 20  # bytes printed during one call
    reply: int = 256 << 20  # bytes in one answer
    file: int = 16 * _GIB  # bytes in any one file that a candidate writes


class LostError(Exception):
    """The process is gone, or had to be ended."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Process:
    """A supervised subprocess, with one socket for calls and one for control."""

    def __init__(self, role: Role, scratch: Path, limits: Limits) -> None:
        self.ready = False
        self.limits = limits
        self._printed = 0
        self._head = self._tail = b""
        self._breach: LostError | None = None
        self._ended = threading.Event()
        self._family: list[psutil.Process] = []
        self._control, control = socket.socketpair()
        self._calls, calls = socket.socketpair()
        with control, calls:
            fds = (control.fileno(), calls.fileno())
            arguments = [role, str(scratch), *map(str, (*fds, limits.file))]
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "max_evol.tools.executors.supervisor", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=fds,
                cwd=None if role == "source" else scratch,
                env=environment(role, scratch),
                start_new_session=True,  # a group to end, and out of reach of Ctrl-C
            )
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def alive(self) -> bool:
        return self._breach is None and self._popen.poll() is None

    @property
    def output(self) -> str:
        """Both ends of what the last call printed. A crash gives its cause before its stacks."""
        skipped = self._printed - len(self._head) - len(self._tail)
        gap = f"\n[{skipped:,} bytes left out]\n".encode() if skipped > 0 else b""
        return (self._head + gap + self._tail).decode(errors="replace").strip()

    def hide(self, folders: Iterable[str], timeout: float) -> set[str]:
        self._send(self._control, json.dumps(list(folders)).encode(), timeout)
        return set(json.loads(self._receive(self._control, timeout)))

    def wait_until_ready(self, timeout: float) -> None:
        if not self.ready:
            self._receive(self._calls, timeout)
            self.ready = True

    def exchange(self, request: bytes, timeout: float) -> bytes:
        self._printed, self._head, self._tail = 0, b"", b""
        self._send(self._calls, request, timeout)
        return self._receive(self._calls, timeout)

    def end(self) -> None:
        if self._ended.is_set():
            return
        self._kill()
        self._popen.wait()
        self._ended.set()
        self._watcher.join()
        self._control.close()
        self._calls.close()

    def _kill(self) -> None:
        self._rescan()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for member in self._family:  # those that left the group
            with contextlib.suppress(psutil.Error):
                member.kill()

    def _send(self, channel: socket.socket, line: bytes, timeout: float) -> None:
        try:
            channel.settimeout(max(timeout, _POLL_SECONDS))
            channel.sendall(line + b"\n")
        except OSError:
            raise self._cause_of_death() from None

    def _receive(self, channel: socket.socket, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout
        data = bytearray()
        while not data.endswith(b"\n"):
            if time.monotonic() > deadline:
                raise LostError("timeout", f"did not finish within {timeout:g} s")
            if len(data) > self.limits.reply:
                raise LostError("limit", f"answered with over {self.limits.reply:,} bytes")
            try:
                channel.settimeout(_RESCAN_SECONDS / 2)  # it raises if another thread has closed it
                chunk = channel.recv(1 << 20)
            except TimeoutError:
                if self.alive:  # a child of a dead worker may still hold the socket open
                    continue
                chunk = b""
            except OSError:
                chunk = b""
            if not chunk:
                raise self._cause_of_death()
            data += chunk
        return bytes(data)

    def _cause_of_death(self) -> LostError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout=5)
        self.end()
        if self._breach:
            return self._breach
        code = self._popen.returncode
        number = -code if code < 0 else code - 128
        if 0 < number < signal.NSIG:
            return LostError("crash", f"was ended by signal {number} ({signal.strsignal(number)})")
        return LostError("crash", f"exited with status {code} before it had finished")

    @property
    def resident(self) -> int:
        """Bytes in memory now, children included."""
        self._rescan()
        return self._used()

    def _used(self) -> int:
        used = 0
        for member in self._family:
            with contextlib.suppress(psutil.Error):
                used += member.memory_info().rss
        return used

    def _watch(self) -> None:
        assert self._popen.stdout
        poller = select.poll()
        poller.register(self._popen.stdout, select.POLLIN)
        measured = scanned = 0.0
        with self._popen.stdout as output:
            while True:
                has_ended = self._ended.is_set()  # asked first, so that no last words are missed
                if poller.poll(_POLL_SECONDS * 1000):
                    chunk = os.read(output.fileno(), 1 << 16)
                    self._printed += len(chunk)
                    room = _KEPT_BYTES - len(self._head)
                    self._head += chunk[:room]
                    self._tail = (self._tail + chunk[room:])[-_KEPT_BYTES:]
                    if not chunk:
                        return
                elif has_ended:
                    return
                if (now := time.monotonic()) - measured < _POLL_SECONDS:
                    continue
                measured = now
                if now - scanned > _RESCAN_SECONDS or len(self._family) < 2:
                    scanned = now
                    self._rescan()
                if breach := self._over_limit():
                    self._breach = breach
                    self._kill()
                    return

    def _rescan(self) -> None:
        if self._popen.returncode is None:
            with contextlib.suppress(psutil.Error):
                leader = psutil.Process(self.pid)
                self._family = [leader, *leader.children(recursive=True)]

    def _over_limit(self) -> LostError | None:
        if self._printed > self.limits.output:
            return LostError("limit", f"printed more than {self.limits.output:,} bytes")
        if self._used() > self.limits.memory:
            return LostError("memory", f"used over {self.limits.memory / _GIB:.1f} GiB of memory")
        return None
