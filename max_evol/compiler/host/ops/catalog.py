"""The table of PyTorch operations with every row in it. Importing a module adds its rows."""

from max_evol.compiler.host.ops import (
    allocation,
    complex_numbers,
    convolution,
    elementwise,
    indexing,
    joining,
    matmul,
    norms,
    queries,
    reductions,
    registry,
    sorting,
    views,
)
from max_evol.compiler.host.ops.registry import FACTORIES, PROPERTIES
from max_evol.compiler.host.ops.spellings import with_spellings

MODULES = (
    allocation,
    complex_numbers,
    convolution,
    elementwise,
    indexing,
    joining,
    matmul,
    norms,
    queries,
    reductions,
    sorting,
    views,
)
OPS = {name: with_spellings(name, row) for name, row in registry.OPS.items()}

__all__ = ["FACTORIES", "MODULES", "OPS", "PROPERTIES"]
