"""Joins a source's ports for several benchmark sizes into one module, which picks by shape.

They share one `Config` class, and all that they define alike. A name that they define in several
ways gets the name of its size as an ending.
"""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from max_evol.compiler.emit.definitions import runtime_definitions
from max_evol.compiler.emit.module import HELPERS_HEADING
from max_evol.compiler.emit.names import free_name
from max_evol.compiler.emit.port_text import EmittedPort, module_text, shared_names
from max_evol.compiler.emit.summary import list_item, listing
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.syntax import docstring, indented

_IMPORTS = (
    *("import functools", "import math", "from collections.abc import Callable"),
    *("from typing import Any", "from typing import NamedTuple", "import jax"),
)


@dataclass(frozen=True)
class ShapeClass:
    """A port, and the benchmark size that it was tuned at."""

    name: str
    shapes: tuple[tuple[int, ...], ...]  # of the arrays. With none, every call is nearest to it
    text: str


def are_alike(classes: Sequence[ShapeClass]) -> bool:
    """Whether the ports differ in their docstrings at most."""
    codes = ([ast.dump(each.node) for each in EmittedPort(c.text).statements] for c in classes)
    return len(set(map(tuple, codes))) == 1


def join_shape_classes(classes: Sequence[ShapeClass]) -> str:
    """Return one module with all the ports. Raise RefusedError if they cannot share one."""
    ports = [EmittedPort(each.text) for each in classes]
    if len({"REQUIRES_X64" in port.defined for port in ports}) > 1:
        raise RefusedError("only some of them need `jax.enable_x64`")
    configs = [_take_config(port) for port in ports]
    aliases = [_take_aliases(port) for port in ports]
    entries = [name for name in ports[0].defined if all(_is_entry(p, name) for p in ports)]
    if aliases[0].get("forward", "forward") not in entries:
        raise RefusedError("`forward` does not take a `config` in each")
    taken = set(re.findall(r"\w+", "".join(each.text for each in classes)))
    names, owners = _names(classes, ports, entries, taken)

    heads, helpers = list[str](), list[str]()
    for at, port in enumerate(ports):
        section = heads
        for each in port.statements:
            before, heading, text = port.text(each, names[at]).rpartition(HELPERS_HEADING)
            section = helpers if heading else section
            if all(owners[at][name] == at for name in each.names):
                section.append((before + text).strip())

    fields = {name: field for config in reversed(configs) for name, field in config.items()}
    fields = {name: fields[name] for config in configs for name in config}
    table = free_name("TUNED", taken)
    rows = (
        f"{c.name!r}: _Tuned({c.shapes!r}, {_changes(config, fields)}),"
        for c, config in zip(classes, configs, strict=True)
    )
    functions = [
        f"{entry} = _by_shape({table}, {{"
        + ", ".join(f"{c.name!r}: {own[entry]}" for c, own in zip(classes, names, strict=True))
        + "})"
        for entry in entries
    ]
    declared = indented([*map(ast.unparse, fields.values())])
    parts = [
        "\n".join(["@dataclasses.dataclass(frozen=True)", "class Config:", *declared]),
        *heads,
        *runtime_definitions("shape_classes").values(),
        "\n".join([f"{table} = {{", *indented([*rows]), "}"]),
        "\n".join([*functions, *(f"{new} = {old}" for new, old in aliases[0].items())]),
        HELPERS_HEADING,
        *helpers,
    ]
    imports = [*(line for port in ports for line in port.imports), *_IMPORTS]
    return module_text(_docstring(classes, ports, table), imports, parts)


def _take_config(port: EmittedPort) -> dict[str, ast.AnnAssign]:
    """Take `Config` out of a port, and return its fields."""
    node = port.remove("Config").node if "Config" in port.defined else None
    if not isinstance(node, ast.ClassDef):
        raise RefusedError("one of them has no `Config`")
    fields = [each for each in node.body if not isinstance(each, ast.Pass)]
    if not all(isinstance(each, ast.AnnAssign) and each.value for each in fields):
        raise RefusedError("one `Config` has more than fields with defaults")
    return {ast.unparse(each.target): each for each in fields if isinstance(each, ast.AnnAssign)}


def _take_aliases(port: EmittedPort) -> dict[str, str]:
    """Take out of a port its lines like `forward = NAME`, and return them."""
    for name in (aliases := port.aliases()):
        port.remove(name)
    return aliases


def _is_entry(port: EmittedPort, name: str) -> bool:
    return name in port.defined and port.takes_config(name)


def _names(
    classes: Sequence[ShapeClass], ports: list[EmittedPort], entries: list[str], taken: set[str]
) -> tuple[list[dict[str, str]], list[dict[str, int]]]:
    """Return each port's new names, and for each of its names the first port that defines it so."""
    owners: list[dict[str, int]] = []
    for at, port in enumerate(ports):
        owners.append(dict.fromkeys(port.defined, at))
        for earlier in reversed(range(at)):
            owners[at] |= dict.fromkeys(shared_names(ports[earlier], port), earlier)
    versions = dict.fromkeys(pair for own in owners for pair in own.items())
    counts, new = Counter(name for name, _ in versions), dict[tuple[str, int], str]()
    for name, at in versions:
        ending = re.sub(r"\W+", "_", classes[at].name, flags=re.ASCII).strip("_") or at
        wish = f"{name}_{ending}" if counts[name] > 1 else f"_{name}" if name in entries else name
        new[name, at] = name if wish == name else free_name(wish, (*taken, *new.values()))
    return [{name: new[name, at] for name, at in own.items()} for own in owners], owners


def _changes(config: dict[str, ast.AnnAssign], defaults: dict[str, ast.AnnAssign]) -> str:
    values = (
        (name, f.value) for name, f in config.items() if ast.dump(f) != ast.dump(defaults[name])
    )
    return f"Config({', '.join(f'{name}={ast.unparse(v)}' for name, v in values if v)})"


def _docstring(classes: Sequence[ShapeClass], ports: list[EmittedPort], table: str) -> str:
    """Return the first port's docstring, with the notes that not all have after their size."""
    split = [re.split(r"\n(?=- )", port.docstring) for port in ports]
    common = [note for note in split[0][1:] if all(note in other for other in split)]
    sizes = listing([f"`{each.name}`" for each in classes])
    picks = (
        f"It has a port for each of the sizes {sizes}. A call runs the nearest one in `{table}`."
    )
    own = (
        list_item(f"For `{each.name}`: {' '.join(note[2:].split())}")
        for each, (_, *notes) in zip(classes, split, strict=True)
        for note in notes
        if note not in common
    )
    return docstring("\n".join([split[0][0], *common, list_item(picks), *own]))
