"""Imports the user's file as Python would run it, with its siblings and its package."""

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import linecache
import sys
from pathlib import Path
from types import ModuleType

from max_evol.capture import notebook
from max_evol.capture.recordings import Recording
from max_evol.capture.spec import refusal


def run_main(module: ModuleType, text: str) -> None:
    """Run what `python file.py` would run beyond an import."""
    for node in ast.parse(text).body:
        if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
            body = ast.Module(node.body, [])
            exec(compile(body, str(module.__file__), "exec", dont_inherit=True), vars(module))


def import_module(name: str) -> ModuleType:
    """Import a module by name, looking in the working folder last."""
    _search(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise refusal("source", f"no module or file named {name}") from None
        raise


def module_name(path: Path) -> tuple[Path, str]:
    """Return the folder that holds the file's outermost package, and the file's module name."""
    root, packages = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    # A private name, because a file called `select.py` or `jax.py` must not replace that module.
    private = f"_source_{hashlib.sha256(str(path).encode()).hexdigest()[:8]}"
    return root, ".".join([*packages, private])


def import_file(path: Path, text: str) -> ModuleType:
    """Run `text` as the module at `path`, where it can import its siblings and its package."""
    root, name = module_name(path)
    alone = root == path.parent
    for folder in (Path.cwd(), root):
        _search(folder)
    if alone:
        sys.path.insert(0, str(path.parent))
    _search(path.parent)
    importlib.invalidate_caches()
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    linecache.checkcache(str(path))  # Triton reads a kernel's text through this cache
    if notebook.is_notebook(path):
        linecache.cache[str(path)] = len(text), None, text.splitlines(keepends=True), str(path)
        vars(module)["display"] = print
    try:
        exec(compile(text, str(path), "exec", dont_inherit=True), module.__dict__)
    finally:
        # Left in front, the folder's files would shadow what PyTorch imports later.
        if alone and str(path.parent) in sys.path:
            sys.path.remove(str(path.parent))
        _search(path.parent)
    return module


def search_as(recording: Recording, by_name: bool) -> None:
    """Look for modules where a recorded command did. A source given as a file may be a copy."""
    for folder in map(Path, recording.paths):
        if folder != recording.root:
            _search(folder)
    is_installed = recording.root.name.endswith("-packages")
    if by_name and not is_installed and sys.path[0] != str(recording.root):
        sys.path.insert(0, str(recording.root))


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
