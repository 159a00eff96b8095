"""Runs in a Colab VM's kernel, once for each round trip. The host lives on between them."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
from typing import Any

_MOST_BYTES = 16 << 20
_GATHER_SECONDS = 0.2  # answers that come close together share a trip


def trip(stem: str, ticket: str, arguments: list[str] | None, sent: int, wait: float) -> None:
    """Writes STEM.out: the ticket, whether the host lives, and what it has said."""
    hosts: dict[str, Any] = vars(sys).setdefault("max_evol_hosts", {})
    if arguments is not None:
        for old, _ in hosts.values():
            old.terminate()
        hosts.clear()
        hosts[stem] = _start(stem, arguments)
    host, said = hosts[stem]
    if sent:
        with open(stem + ".in", "rb") as file:
            data = file.read()
        if len(data) != sent:
            raise ValueError("the upload is not whole")
        with contextlib.suppress(BrokenPipeError):
            host.stdin.write(data)
            host.stdin.flush()
    answer, state = bytearray(), b"alive"
    with contextlib.suppress(queue.Empty):
        while len(answer) < _MOST_BYTES and state == b"alive":
            chunk = said.get(timeout=_GATHER_SECONDS if answer else wait)
            answer += chunk
            state = state if chunk else b"ended"
    if state == b"ended":
        with open(stem + ".log", "rb") as file:
            answer = bytearray(file.read()[-2000:])
    with open(stem + ".out", "wb") as file:
        file.write(b"%b %b %d\n" % (ticket.encode(), state, len(answer)) + answer)


def _start(stem: str, arguments: list[str]) -> tuple[Any, "queue.Queue[bytes]"]:
    with open(stem + ".log", "wb") as log:
        pipe = subprocess.PIPE
        host: Any = subprocess.Popen(
            [sys.executable, *arguments], stdin=pipe, stdout=pipe, stderr=log
        )
    said: queue.Queue[bytes] = queue.Queue(maxsize=1024)

    def listen() -> None:
        while chunk := os.read(host.stdout.fileno(), 1 << 20):
            said.put(chunk)
        said.put(b"")

    threading.Thread(target=listen, daemon=True).start()
    return host, said
