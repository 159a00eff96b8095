"""Writes the standalone test that is delivered with a port, and that the comparator runs."""

import ast
import dataclasses
import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from max_evol import wire
from max_evol.capture import data
from max_evol.capture.records import Capture, Case
from max_evol.capture.variant_records import CASE_PREFIX
from max_evol.tools.verify import outputs
from max_evol.tools.verify.tolerance import ExpectedOutput, expectations

FORMAT_VERSION = 1
_DELIVERED_BYTES = 5 << 20  # users commit this file
_HERE = Path(__file__).parent


def write_tests(
    capture: Capture, folder: Path, module_name: str, transformations: Mapping[str, str] = {}
) -> list[Path]:
    """Write test_MODULE.py and test_MODULE.npz, to lie beside MODULE.py.

    `transformations` has the name of the case to run under each one.
    """
    # Pallas's interpreter, in which a CPU runs the test, would take minutes over a long case.
    capture = dataclasses.replace(capture, extents=())
    expected = expectations(outputs.checked_cases(capture))
    return write(capture, expected, folder, module_name, _DELIVERED_BYTES, transformations)


def write(
    capture: Capture,
    expected: Sequence[ExpectedOutput],
    folder: Path,
    name: str,
    budget: float,
    transformations: Mapping[str, str] = {},
) -> list[Path]:
    """Write the test and its data.

    Cases that would take the data past `budget` bytes are left out, except the first two and those
    of `transformations`. A variant's cases are the last to go.
    """
    store, cases = _Store(), []
    eager, invented = outputs.eager_cases(capture), outputs.invented(capture)
    checked = outputs.checked_cases(capture)
    needed = [
        *eager,
        *(c for c in checked if c.name in transformations.values() and c not in eager),
    ]
    others = (case for case in checked if case not in needed)
    for case in [*needed, *sorted(others, key=lambda case: not case.name.startswith(CASE_PREFIX))]:
        grown = store.copy()
        entry = _case(case, [item for item in expected if item.case is case], grown)
        if case in needed or sum(array.nbytes for array in grown.arrays.values()) <= budget:
            store = grown
            cases.append(entry | {"eager": case in eager, "invented": case in invented})
    manifest = {
        "version": FORMAT_VERSION,
        "names": ["forward", *capture.launchers],
        "cases": cases,
        "dtypes": store.dtypes,
        "transformations": dict(transformations),
    }
    store.arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    folder.mkdir(parents=True, exist_ok=True)
    test, reference = folder / f"test_{name}.py", folder / f"test_{name}.npz"
    with reference.open("wb") as file:
        np.savez(file, allow_pickle=False, **store.arrays)
    test.write_text(_standalone(bool(transformations)), encoding="utf-8")
    return [test, reference]


@dataclasses.dataclass
class _Store:
    """Arrays by content: cases often share weights and index tables."""

    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)

    def copy(self) -> "_Store":
        return _Store(dict(self.arrays), dict(self.dtypes))

    def add(self, array: np.ndarray) -> str:
        described = f"{array.dtype.name}{array.shape}".encode() + array.tobytes()
        key = hashlib.sha256(described).hexdigest()[:20]
        if hasattr(ml_dtypes, array.dtype.name):  # an .npz file has no notation for these
            self.dtypes[key] = array.dtype.name
            array = array.view(f"u{array.itemsize}")
        self.arrays[key] = array
        return key


def _case(case: Case, expected: Sequence[ExpectedOutput], store: _Store) -> dict[str, Any]:
    assert case.inputs_file
    return {
        "name": case.name,
        "entry": case.entry,
        "seed": case.seed,
        "args": wire.encode(case.args),
        "kwargs": wire.encode(case.kwargs),
        "gradient": wire.encode(outputs.for_candidate(case).gradient),
        "tree": wire.encode(outputs.for_candidate(case).outputs),
        "inputs": {key: store.add(array) for key, array in data.load(case.inputs_file).items()},
        "outputs": [
            {
                "label": item.label,
                "key": item.key,
                "want": store.add(item.reference.want),
                "defined": None if item.defined is None else store.add(item.defined),
                "tolerance": dataclasses.asdict(item.tolerance),
            }
            for item in expected
        ],
    }


def _standalone(transformed: bool) -> str:
    """Return the tests, then the comparison, under one set of imports.

    No text of the user's is in it.
    """
    imports: dict[tuple[bool, bool, str], set[str]] = {}  # the names taken from each module
    bodies, docstrings = [], []
    names = ["delivered.py", "compare.py", "../executors/tpu_guard.py", "transformations.py"]
    for name in [*names, *["delivered_transformations.py"] * transformed]:
        text = (_HERE / name).read_text(encoding="utf-8")
        docstring, *nodes = ast.parse(text).body
        docstrings.append(ast.get_source_segment(text, docstring))
        end = 0
        for node in nodes:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                break
            end = node.end_lineno or node.lineno
            is_from = isinstance(node, ast.ImportFrom)
            module = getattr(node, "module", None) or node.names[0].name
            if not module.startswith("max_evol"):
                foreign = module.partition(".")[0] not in sys.stdlib_module_names
                taken = imports.setdefault((foreign, is_from, module), set())
                taken.update(map(ast.unparse, node.names))
        bodies.append("\n".join(text.splitlines()[end:]).strip())
    lines = [
        (foreign, f"from {module} " * is_from + f"import {', '.join(sorted(taken))}")
        for (foreign, is_from, module), taken in sorted(imports.items())
    ]
    groups = ("\n".join(line for kind, line in lines if kind is own) for own in (False, True))
    head = "\n\n".join([str(docstrings[0]), *groups])
    guard = "# Where libtpu is installed without a TPU, it would call a cloud metadata address."
    parts = [
        f"{head}\n\n{bodies[0]}",
        *bodies[4:],
        f"# The transformations.\n\n{bodies[3]}",
        f"# The comparison.\n\n{bodies[1]}",
        f"{guard}\n\n{bodies[2]}",
    ]
    return "\n\n\n".join(parts) + "\n"
