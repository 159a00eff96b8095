"""Empty stand-ins for modules that a source imports and its kernels do not need."""

import importlib.abc
import importlib.machinery
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn


def skip(names: Iterable[str]) -> None:
    """Make these modules, and all below them, import as stand-ins from now on.

    Of `PACKAGE.__init__`, only that file is left out, and the package's modules stay.
    """
    _FINDER.names.update(names)
    if _FINDER.names and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Skipped:
    """A name in a skipped module. It serves to define things, and raises where it would compute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> "_Skipped":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Skipped(f"{self._name}.{name}")

    def __call__(self, *args: object, **kwargs: object) -> "_Skipped":
        # What a module's top level gets from a call or a decorator is itself a stand-in.
        if sys._getframe(1).f_code.co_flags & inspect.CO_OPTIMIZED:
            self._needed()
        return self

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type(self._name, (), {"__init__": lambda *_, **__: self._needed()}),)

    def _annotation(self, other: object) -> "_Skipped":
        return self

    def _needed(self, *_: object) -> NoReturn:
        raise RuntimeError(f"{self._name} is needed, so its import cannot be skipped")

    def __eq__(self, other: object) -> bool:
        # `typing` compares what is in an annotation with its own forms.
        if sys._getframe(1).f_globals["__name__"] != "typing":
            self._needed()
        return self is other

    __getitem__ = __or__ = __ror__ = _annotation
    __bool__ = __iter__ = __str__ = __len__ = __index__ = __float__ = _needed
    __lt__ = __le__ = __gt__ = __ge__ = _needed
    __hash__ = object.__hash__


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Any, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if any(f"{name}.".startswith(f"{skipped}.") for skipped in self.names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if f"{name}.__init__" not in self.names:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        if spec := next(filter(None, others), None):
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        folders = map(Path, getattr(module, "__path__", ()))
        real = {path.name.partition(".")[0] for folder in folders for path in folder.iterdir()}

        def attribute(name: str) -> _Skipped:
            # `from package import name` then imports a real module.
            if name in real or name.startswith("__"):
                raise AttributeError(name)
            return _Skipped(f"{module.__name__}.{name}")

        vars(module)["__getattr__"] = attribute


_FINDER = _Finder()
