"""The entry points of pytest and unittest, which a file of tests may call for itself."""

import contextlib
import sys
from collections.abc import Iterator
from unittest import mock


@contextlib.contextmanager
def without_runners() -> Iterator[None]:
    """Make `pytest.main` and `unittest.main` do nothing, and succeed, within a block."""
    with contextlib.ExitStack() as stack:
        for name in {"unittest", "pytest"} & sys.modules.keys():
            stack.enter_context(mock.patch.object(sys.modules[name], "main", lambda *_, **__: 0))
        yield
