"""Reads the docstrings and examples of the installed libraries. It runs in a worker."""

import ast
import enum
import importlib
import inspect
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from max_evol.compiler.targets import Platform, back_ends, pallas_default
from max_evol.knowledge.passages import Passage, pieces


@dataclass(frozen=True)
class IndexedModule:
    """A library's module whose docstrings are read."""

    name: str
    aliases: tuple[str, ...]  # as people import it; the first is shown
    target: str | None = None
    indexed: str = ".*"  # the other names can be looked up, but would crowd a search


_PALLAS = "jax.experimental.pallas"
MODULES = (
    IndexedModule(_PALLAS, ("pl", "pallas")),
    *(
        IndexedModule(each.pallas_import, each.pallas_aliases or (each.pallas_module,), each.name)
        for each in back_ends()
    ),
    IndexedModule("triton.language", ("tl",), indexed=r"(?!.*_type$|base_).*"),
    IndexedModule(
        "triton", ("triton",), indexed="autotune|heuristics|jit|Config|cdiv|next_power_of_2"
    ),
    IndexedModule(
        "jax.lax",
        ("lax",),
        indexed="fori_loop|while_loop|cond|select|dot_general|div|rem|axis_index|Precision"
        "|broadcasted_iota|broadcast_in_dim|bitcast_convert_type|shift_right_logical",
    ),
    IndexedModule("jax.numpy", ("jnp",), indexed=""),
)
_USES_PALLAS = re.compile(r"\b(pl|plgpu|pltpu)\.\w")
_BRIEF = 600


@dataclass(frozen=True)
class InstalledDocs:
    """The passages of the installed libraries. The unindexed can only be looked up by name."""

    STORED_AS = "Harvest"

    indexed: list[Passage]
    unindexed: list[Passage]


def extract() -> InstalledDocs:
    """Import each of `MODULES`, and read its docstrings, and Pallas's examples."""
    # Nothing here needs a device, and libtpu would ask a cloud's metadata server for one.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    found = InstalledDocs([], [])
    with warnings.catch_warnings(action="ignore"):
        for module in MODULES:
            try:
                loaded = importlib.import_module(module.name)
            except ImportError:
                continue  # Triton has no wheel for this system, say
            _read_module(module, loaded, found)
            if module.name == _PALLAS:
                found.indexed.extend(_examples(Path(loaded.__path__[0]) / "ops"))
    return found


def _release(module_name: str) -> str:
    root = module_name.partition(".")[0]
    return f"{root} {importlib.import_module(root).__version__}"


def _read_module(module: IndexedModule, loaded: Any, found: InstalledDocs) -> None:
    for name, value in sorted(vars(loaded).items()):
        if name.startswith("_") or inspect.ismodule(value):
            continue
        title, dotted = f"{module.aliases[0]}.{name}", f"{module.name}.{name}"
        names = tuple(dict.fromkeys([dotted, *(f"{alias}.{name}" for alias in module.aliases)]))
        source = f"{_release(module.name)}, {dotted}"
        text = _describe(title, value)
        if callable(value) and re.fullmatch(module.indexed, name):
            found.indexed.extend(
                Passage("api", title, source, piece, module.target, () if at else names)
                for at, piece in enumerate(pieces(text))
            )
        else:
            brief = text if len(text) <= _BRIEF else text[:_BRIEF] + " ..."
            found.unindexed.append(Passage("api", title, source, brief, module.target, names))


def _describe(title: str, value: Any) -> str:
    if not callable(value):
        return f"{title} is a {type(value).__name__}"
    function = getattr(value, "fn", value)  # a triton.jit function
    doc = inspect.cleandoc(str(value.__doc__ or function.__doc__ or ""))
    if isinstance(value, enum.EnumMeta):
        return f"{title}: one of {', '.join(value.__members__)}\n\n{doc}"
    return f"{title}{_parameters(function)}\n\n{doc}".strip()


def _parameters(function: Any) -> str:
    """Format a signature without annotations, which are most of JAX's and mean little."""
    try:
        parameters = inspect.signature(function).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters if not p.name.startswith("_")]
        return re.sub(r" at 0x[0-9a-f]+", "", str(inspect.Signature(plain)))
    except (TypeError, ValueError):
        return "(...)"


def _examples(folder: Path) -> Iterator[Passage]:
    for path in sorted(folder.rglob("*.py")):
        text, name = path.read_text(encoding="utf-8"), path.relative_to(folder).as_posix()
        target = _example_target(name, text)
        lines = text.split("\n")
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef):
                title = f"Example {name}: {node.name}"
                source = f"{_release(_PALLAS)}, pallas/ops/{name}:{node.lineno}"
                for piece in pieces("\n".join(lines[node.lineno - 1 : node.end_lineno])):
                    if _USES_PALLAS.search(piece):
                        yield Passage("example", title, source, piece, target)


def _example_target(name: str, text: str) -> str:
    """Return the target of one of Pallas's examples, by its folder and the back end it names."""
    platform: Platform = "tpu" if name.startswith("tpu/") else "cuda"
    others = (t for t in back_ends() if t.platform == platform and not t.pallas_default)
    return next((t for t in others if t.pallas_module in text), pallas_default(platform)).name
