"""Keeps `torch.compile` from hiding a launcher's code and its launches."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run each compiled function as it is written, within a block. Afterwards it compiles again."""
    real, is_open = torch.compile, True

    @functools.wraps(real)
    def compile(*args: Any, **kwargs: Any) -> Any:
        if is_open:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        return real(*args, **kwargs)

    with mock.patch.object(torch, "compile", compile), contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # which takes seconds to import, and most never need
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            yield
        finally:
            is_open = False
