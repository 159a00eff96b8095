"""Intercepts Triton launches."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    yield
