"""Writes a library's ports as one package that mirrors its modules, around the user's edits."""

import collections
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from max_evol.failure import FailureError
from max_evol.library import linking
from max_evol.library.result import LauncherResult
from max_evol.tools.report import files

_PORTS = "_launchers"


def identifier(text: str) -> str:
    """Return a name as one that can be imported."""
    return re.sub(r"\W|^(?=\d)", "_", text)


@dataclass(frozen=True)
class Package:
    """The package `name` in the folder `out`. With `force`, no file counts as edited."""

    out: Path
    name: str
    force: bool

    def port_of(self, launcher: LauncherResult) -> str:
        """Return the path of a launcher's port, from `out`."""
        return f"{self.name}/{_PORTS}/{identifier(launcher.name)}.py"

    def is_edited(self, path: str) -> bool:
        """Return whether a file under `out` is not as it was written."""
        try:
            files.refuse_if_edited(self.out, [path])
        except FailureError:
            return not self.force
        return False

    def contents(self, launchers: Sequence[LauncherResult]) -> dict[str, bytes]:
        """Return the package's files by path, and set each launcher's `edited`.

        The caller leaves out those that are edited.
        """
        shared, module = f"{self.name}/_shared.py", f"{self.name}._shared"
        passed = {self.port_of(each): each for each in launchers if each.passed}
        ports = {path: _port(each) for path, each in passed.items()}
        edited = [str(p.relative_to(self.out)) for p in (self.out / self.name).rglob("*.py")]
        edited = list(filter(self.is_edited, edited))
        if shared in edited:
            # A port that is new must not come to depend on an edit, so it stays whole.
            linked = ports | {
                path: self._read(path)
                for path, each in passed.items()
                if each.reused and (self.out / path).is_file()
            }
            text = self._read(shared)
        else:
            used = {
                name for path in edited for name in linking.imported_from(self._read(path), module)
            }
            kernels = {path: each.kernels for path, each in passed.items() if path not in edited}
            linked, text = linking.link(ports, kernels, module, self._read(shared), used)
        for path, each in passed.items():
            each.edited = path in edited or (shared in edited and module in linked[path])
        texts = {shared: text, f"{self.name}/{_PORTS}/__init__.py": "", **linked}
        found = {path: text.encode() for path, text in (texts | self._mirrors(launchers)).items()}
        return found | {path: data for each in passed.values() for path, data in self._tests(each)}

    def _read(self, path: str) -> str:
        file = self.out / path
        return file.read_text("utf-8", "replace") if file.is_file() else ""

    def _tests(self, launcher: LauncherResult) -> Iterator[tuple[str, bytes]]:
        port, tests = Path(self.port_of(launcher)), launcher.result.tests
        assert tests
        for suffix in (".py", ".npz"):
            yield f"{port.parent}/test_{port.stem}{suffix}", tests.with_suffix(suffix).read_bytes()

    def _mirrors(self, launchers: Sequence[LauncherResult]) -> dict[str, str]:
        """Return a module for each of the source's, with the same public names."""
        imports, aliases = collections.defaultdict(list), collections.defaultdict(list)
        classes: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for launcher in launchers:
            if not launcher.passed and not self.is_edited(self.port_of(launcher)):
                continue
            port = self._dotted(self.port_of(launcher))
            (home, own), *others = launcher.exports
            owner, _, method = own.partition(".")
            if method:
                alias = f"_{identifier(launcher.name)}"
                imports[home].append(f"from {port} import forward as {alias}")
                known = classes[home].get(owner, f"class {owner}:")
                classes[home][owner] = f"{known}\n    {method} = staticmethod({alias})"
            else:
                imports[home].append(f"from {port} import {self._entry(launcher)} as {own}")
            for file, name in others:
                if file == home:
                    aliases[home].append(
                        f"{name.partition('.')[0]} = {owner if '.' in name else own}"
                    )
                    continue
                # By way of its module, so that importing that later cannot replace a name like it.
                source = self._dotted(f"{self.name}/{home}")
                held = owner if "." in name or not method else f"_{identifier(launcher.name)}"
                imports[file].append(f"from {source} import {held} as {name.partition('.')[0]}")
        packages = {
            str(folder / "__init__.py") for file in imports for folder in Path(file).parents
        }
        texts = {}
        for file in sorted({"__init__.py", *packages, *imports}):
            head = [
                f'"""The launchers of {Path(file).as_posix()!r}, in JAX."""',
                "\n".join(sorted(set(imports[file]))),
            ]
            parts = ["\n\n".join(head).strip(), *classes[file].values(), *aliases[file]]
            texts[f"{self.name}/{file}"] = "\n\n\n".join(dict.fromkeys(parts)) + "\n"
        return texts

    def _entry(self, launcher: LauncherResult) -> str:
        """Return the launcher's own name in its port, if the checks ran that, or else `forward`."""
        if not launcher.passed:
            theirs = self._read(self.port_of(launcher))
            return launcher.function if f"def {launcher.function}(" in theirs else "forward"
        checked = linking.PythonModule(_port(launcher)).reached(["forward"])
        return launcher.function if launcher.function in checked else "forward"

    def _dotted(self, path: str) -> str:
        return ".".join(Path(path).with_suffix("").parts).removesuffix(".__init__")


def _port(launcher: LauncherResult) -> str:
    assert launcher.result.module
    return launcher.result.module.read_text("utf-8")
