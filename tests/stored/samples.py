"""Turns a folder that max_evol has worked in into text that can be committed, and back."""

import contextlib
import re
import sqlite3
import sys
from pathlib import Path

_ROOT = "@ROOT@"
_CHECKOUT = Path(__file__).resolve().parents[2]
_BLOB = re.compile(r"X'([0-9A-F]*)'")


def pack(root, paths, release):
    """A database becomes SQL. Python files become .txt, so that no formatter changes a hash."""
    places = {root: _ROOT, sys.prefix: "VENV", sys.base_prefix: "PYTHON", _CHECKOUT: "CHECKOUT"}
    for path in paths:
        text = _dump(path) if path.suffix == ".sqlite" else path.read_text()
        for place, name in places.items():
            text = text.replace(str(place), name)
        ending = {".sqlite": ".sql", ".py": ".txt"}.get(path.suffix, "")
        sample = release / f"{path.relative_to(root)}{ending}"
        sample.parent.mkdir(parents=True, exist_ok=True)
        sample.write_text(text)


def unpack(release, root):
    for sample in filter(Path.is_file, release.rglob("*")):
        text = sample.read_text().replace(_ROOT, str(root))
        path = root / sample.relative_to(release)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".sql":
            with contextlib.closing(sqlite3.connect(path.with_suffix(""))) as connection:
                connection.executescript(text)
        else:
            (path.with_suffix("") if path.suffix == ".txt" else path).write_text(text)


def _dump(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        lines = [_BLOB.sub(_readable, line) for line in connection.iterdump()]
        for name in ("application_id", "user_version"):
            lines.append(f"PRAGMA {name} = {connection.execute(f'PRAGMA {name}').fetchone()[0]};")
    return "\n".join(lines) + "\n"


def _readable(blob):
    """Every blob is JSON, and in hexadecimal the paths in it could not be replaced."""
    text = bytes.fromhex(blob[1]).decode().replace("'", "''")
    return f"CAST('{text}' AS BLOB)"
