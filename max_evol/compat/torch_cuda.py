"""The patches that make PyTorch tell the user's code of a CUDA device that is not there."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _triton as torch_triton
from torch.utils._device import DeviceContext

CUDA_DEVICE = torch.device("cuda", 0)


class _NoOp(contextlib.nullcontext[None]):
    """A device guard, a stream or an event. Work on the CPU is already in order."""

    cuda_stream = 0
    device = CUDA_DEVICE

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def synchronize(self, *args: object) -> None:
        return None

    def elapsed_time(self, end: object) -> float:
        return 1.0

    record = wait = wait_stream = wait_event = record_event = synchronize


class _Generator(torch.Generator):
    def __new__(cls, device: object = "cpu") -> "_Generator":
        return super().__new__(cls, "cpu")


_ANSWERS: dict[str, object] = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "current_stream": _NoOp(),
    "default_stream": _NoOp(),
    "stream": _NoOp(),
    "set_device": None,
    "synchronize": None,
    "empty_cache": None,
    "reset_peak_memory_stats": None,
    "memory_allocated": 0,
    "max_memory_allocated": 0,
    "memory_reserved": 0,
    "max_memory_reserved": 0,
    "set_rng_state": None,
    "set_stream": None,
}
_ACCELERATOR_ANSWERS: dict[str, object] = {
    "current_accelerator": torch.device("cuda"),
    "current_device_index": 0,
    "current_device_idx": 0,
    "set_device_index": None,
    "set_device_idx": None,
}
# Autocast must be on where the source turns it on.
_AS_USERS = ("torch.amp.autocast_mode", "torch.cuda.amp.common")
_GUARDS = ("device", "device_of", "_DeviceGuard", "Stream", "Event")

_set_default = DeviceContext.__init__


@contextlib.contextmanager
def pretending(properties: Any) -> Iterator[None]:
    """Answer the user's questions about devices as one card with these `properties` would.

    PyTorch's own code still gets the true answers.
    """
    memory = properties.total_memory, properties.total_memory
    answers = _ANSWERS | {
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "get_arch_list": [f"sm_{properties.major}{properties.minor}"],
        "mem_get_info": memory,
    }
    accelerator = answers | _ACCELERATOR_ANSWERS | {"get_memory_info": memory}
    del accelerator["get_device_capability"]  # there it is a table of dtypes
    with contextlib.ExitStack() as stack:

        def replace(owner: object, name: str, value: object, create: bool = False) -> None:
            stack.enter_context(mock.patch.object(owner, name, value, create=create))

        for name, answer in answers.items():
            replace(torch.cuda, name, _answering(getattr(torch.cuda, name), answer))
        for name in accelerator.keys() & vars(torch.accelerator).keys():
            real = getattr(torch.accelerator, name)
            replace(torch.accelerator, name, _answering(real, accelerator[name]))
        replace(torch.accelerator, "device_index", _NoOp)
        # A build of PyTorch without CUDA lacks this one.
        replace(torch._C, "_cuda_getCurrentRawStream", lambda device=None: 0, create=True)
        for name in _GUARDS:
            replace(torch.cuda, name, _NoOp)
        for name in ("range_push", "range_pop"):
            replace(torch.cuda.nvtx, name, _NoOp)
        replace(torch, "Generator", _Generator)
        replace(DeviceContext, "__init__", _default_to_cpu)
        replace(torch_triton, "has_triton", _answering(torch_triton.has_triton, True))
        # A fake tensor's device is a Python property, which no function mode sees.
        replace(FakeTensor, "device", property(_answering(FakeTensor.device.fget, CUDA_DEVICE)))
        yield


def is_users_frame(frame: FrameType | None) -> bool:
    """Return whether the code that runs in a frame is to be told that there is a GPU."""
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else "torch"
    # PyTorch's own Triton launchers are sources like any other.
    outside = module.partition(".")[0] not in ("torch", "max_evol")
    return outside or "_triton_ops" in module or module in _AS_USERS


def names_cuda(value: object) -> bool:
    """Return whether PyTorch would take a `device` argument for a GPU."""
    if isinstance(value, torch.device):
        return bool(value.type == "cuda")
    return type(value) is int or (isinstance(value, str) and value.startswith("cuda"))


def _answering(real: Callable[..., object], answer: object) -> Callable[..., object]:
    @functools.wraps(real)
    def ask(*args: object, **kwargs: object) -> object:
        return answer if is_users_frame(sys._getframe(1)) else real(*args, **kwargs)

    return ask


def _default_to_cpu(context: object, device: object) -> None:
    _set_default(context, "cpu" if names_cuda(device) else device)
