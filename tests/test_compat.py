"""Only `compat` may use what JAX, PyTorch and Triton do not promise to keep."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
COMPAT = ROOT / "max_evol" / "compat"
# Mosaic GPU's inline code is MLIR, and a port must run without this package.
COPIED_INTO_PORTS = [
    ROOT / f"max_evol/compiler/emit/runtime/gpu_{n}.py"
    for n in ("ptx", "mma", "tile_ptx", "tile_edges", "thread_copies")
]
# JAX has no other way for a port to tell a traced number from a known one.
NEEDED_BY_PORTS = ("max_evol/compiler/emit/runtime/arguments.py", "jax.core.Tracer")
LIBRARIES = ("jax", "jaxlib", "torch", "triton")
# Internal, although no part of the name has an underscore.
INTERNAL = (
    *("jax.core", "jax.interpreters", "jax.lib", "jaxlib.mlir", "jaxlib.mosaic", "jaxlib.triton"),
    *(
        "jaxlib.xla_client",
        "torch.multiprocessing.reductions",
        "triton.backends",
        "triton.compiler",
    ),
    *("triton.knobs", "triton.language.core", "triton.language.semantic", "triton.runtime"),
)
NAMED_TUPLE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
BY_NAME = ("getattr", "hasattr", "setattr", "delattr")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def within(dotted, prefixes):
    return any(f"{dotted}.".startswith(f"{prefix}.") for prefix in prefixes)


def is_internal(dotted):
    private = within(dotted, LIBRARIES) and any(map(is_private, dotted.split(".")))
    return private or within(dotted, INTERNAL)


def imports(tree):
    """Yield each import's node, the name that it binds, what that stands for, and what it loads."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                yield node, alias.asname or root, alias.name if alias.asname else root, alias.name
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                dotted = f"{node.module}.{alias.name}"
                yield node, alias.asname or alias.name, dotted, dotted


def own_attributes(tree):
    """Return the names that a file's classes define: such a private attribute is no library's."""
    names = set()
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(owner):
            match node:
                case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                    names.add(name)
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    names.add(name)
    return names


def private_uses(text):
    """Return the line and the text of each private import, private attribute and patch."""
    tree = ast.parse(text)
    bound = {name: meaning for _, name, meaning, _ in imports(tree)}
    own = own_attributes(tree) | NAMED_TUPLE

    def resolve(node):
        match node:
            case ast.Name(id=name):
                return bound.get(name, "")
            case ast.Attribute(value=value, attr=name) if base := resolve(value):
                return f"{base}.{name}"
            case ast.Call(func=ast.Name(id="vars"), args=[value]):
                return resolve(value)
        return ""

    def is_librarys(node):
        return within(resolve(node), (*LIBRARIES, "max_evol.compat"))

    def is_standard(node):
        dotted = node.value if isinstance(node, ast.Constant) else resolve(node)
        return dotted.partition(".")[0] in sys.stdlib_module_names

    def is_foreign(owner, name):
        """An object of unknown type may be a library's, unless the file defines the attribute."""
        if not is_private(name) or is_standard(owner):
            return False
        ours = ast.unparse(owner) in ("self", "cls", "super()")
        return is_librarys(owner) or not (ours or name in own)

    def offends(node):
        match node:
            case ast.Attribute(value=owner, attr=name, ctx=context):
                assigned = is_librarys(owner) and not isinstance(context, ast.Load)
                return assigned or is_internal(resolve(node)) or is_foreign(owner, name)
            case ast.Subscript(value=owner, ctx=ast.Store() | ast.Del()):
                return is_librarys(owner)
            case ast.Call(func=ast.Name(id=function), args=[owner, name, *_]) if (
                function in BY_NAME
            ):
                assigned = function in ("setattr", "delattr") and is_librarys(owner)
                return assigned or (
                    isinstance(name, ast.Constant) and is_foreign(owner, name.value)
                )
            case ast.Call(func=function, args=[first, *_]):
                if within(resolve(function), ("unittest.mock.patch",)):
                    return not is_standard(first)
                loads = resolve(function) == "importlib.import_module"
                return loads and isinstance(first, ast.Constant) and is_internal(first.value)
        return False

    nodes = [node for node, _, _, loaded in imports(tree) if is_internal(loaded)]
    nodes += filter(offends, ast.walk(tree))
    return sorted({node.lineno: ast.unparse(node) for node in reversed(nodes)}.items())


def test_only_compat_uses_private_parts():
    files = [path for path in sorted(COMPAT.parent.rglob("*.py")) if path.parent != COMPAT]
    files = [path for path in files if path not in COPIED_INTO_PORTS]
    assert len(files) > 100
    found = [
        f"{path.relative_to(ROOT)}:{line}: {text}"
        for path in files
        for line, text in private_uses(path.read_text())
        if (str(path.relative_to(ROOT)), text) != NEEDED_BY_PORTS
    ]
    assert not found, "move these to max_evol/compat:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        "import jax._src.core",
        "from jax._src import callback",
        "from torch.utils import _triton",
        "from jaxlib.mlir import ir",
        "from triton.runtime.jit import JITFunction",
        "from triton import compiler",
        "def f(): from triton.backends.compiler import GPUTarget",
        "import importlib; importlib.import_module('torch._dynamo')",
        "import torch; torch._C.DisableTorchFunction()",
        "import triton.language as tl; tl.core.item",
        "import jax; jax.core.Tracer",
        "def f(operator): return operator._schema",
        "def f(operator): return getattr(operator, '_name', '')",
        "import torch; torch.library.Library.impl = None",
        "import torch; del torch.compile",
        "import torch; setattr(torch.cuda, name, None)",
        "import torch; vars(torch)['compile'] = None",
        "from max_evol.compat.triton_runtime import JITFunction; JITFunction.run = None",
        "import jax; from unittest import mock; mock.patch.object(jax, 'devices', list)",
        "from unittest.mock import patch; patch('jax.devices')",
        "from unittest import mock; mock.patch.object(owner, name, value)",
    ],
)
def test_a_private_use_is_found(code):
    assert [line for line, _ in private_uses(f"pass\n{code}")] == [2]


@pytest.mark.parametrize(
    "code",
    [
        "import torch; torch.__version__",
        "from jax.experimental import pallas as pl; pl.pallas_call",
        "from jax.extend.core import Literal",
        "from max_evol.compat import jax_core; jax_core.is_ref",
        "import sys; sys._getframe()",
        "import sys; from unittest import mock; mock.patch.object(sys, 'argv', [])",
        "class A:\n def f(self, other): self._size = other._size",
        "def f(row): return row._replace(a=1)",
    ],
)
def test_a_public_use_is_allowed(code):
    assert private_uses(code) == []


def test_a_file_of_compat_loads_only_its_own_side():
    """A candidate's worker has only JAX, and a source's only PyTorch and Triton."""
    allowed = {"jax": {"jax", "jaxlib"}, "torch": {"torch", "triton"}, "__init__": set()}
    allowed |= {"triton": allowed["torch"], "pytest": set()}
    stray = {}
    for path in COMPAT.glob("*.py"):
        library = path.stem if path.stem == "__init__" else path.stem.partition("_")[0]
        names = (loaded for *_, loaded in imports(ast.parse(path.read_text())))
        roots = {n.removeprefix("max_evol.compat.").split(".")[0].split("_")[0] for n in names}
        stray[path.name] = roots.intersection(LIBRARIES) - allowed[library]
    assert "jax_core.py" in stray
    assert {name: roots for name, roots in stray.items() if roots} == {}


@pytest.mark.parametrize("library", ["jax", "torch", "triton"])
def test_a_library_whose_internals_are_used_has_an_upper_limit(library):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (need,) = (each for each in map(Requirement, needs) if each.name == library)
    assert "<" in {limit.operator for limit in need.specifier}
