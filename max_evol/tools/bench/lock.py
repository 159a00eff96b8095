"""One timing at a time on each GPU, across processes and whatever their MAX_EVOL_HOME."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from max_evol.tools.bench.records import Card
from max_evol.tools.failure import Failure, FailureError

_POLL_SECONDS = 0.01


@contextlib.contextmanager
def exclusive(card: Card) -> Iterator[None]:
    """The system releases the lock if its holder is killed."""
    shared = Path(tempfile.gettempdir(), f"max_evol-gpu-{card.uuid}.lock")
    with contextlib.ExitStack() as held:
        try:
            try:
                held.enter_context(
                    FileLock(shared, mode=0o666).acquire(poll_interval=_POLL_SECONDS)
                )
            except PermissionError:  # some systems keep users out of each other's files in /tmp
                own = shared.with_suffix(f".{os.getuid()}.lock")
                held.enter_context(FileLock(own).acquire(poll_interval=_POLL_SECONDS))
        except OSError as error:
            message = f"cannot lock the GPU through {shared}: {error.strerror}. Set TMPDIR"
            raise FailureError(Failure("benchmark", "unavailable", message)) from error
        yield
