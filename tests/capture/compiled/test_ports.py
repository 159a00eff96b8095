"""Ports give the answers that compiled Triton gave on a GPU, on this machine's GPU or its CPU.

XLA on a CPU flushes subnormal numbers and keeps no sign of a NaN, so those are not compared.
"""

import io
import lzma
import re
import textwrap
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from max_evol.capture import tensors
from max_evol.capture.records import Source
from max_evol.failure import FailureError
from tests.capture.compiled import compare, elementwise, functions, table, tiles
from tests.compiler.host import harness
from tests.compiler.sampling import sampled

KERNELS = [
    kernel.name
    for module in (elementwise, functions, tiles)
    for kernel in module.KERNELS
    if not kernel.name.startswith(("dot", "approximations"))  # a CPU has neither's rounding
    and not kernel.name.startswith("libdevice_uint")  # the compiler refuses nearly all of these
]
# The interpreter runs no assembly, and rounds a fused product where a GPU does not.
GPU_ONLY = ("inline_asm", "fma")
# XLA for a CPU rounds `x * log(2)` or `x - log(2)` before its `exp`. That is an error of one ulp in
# the argument, which the result magnifies by the argument's size.
THROUGH_EXP = re.compile(r"(tl|libdevice)\.(exp2|cosh|sinh)\(a\)")
THROUGH_FLOAT32 = ("a.to(tl.bfloat16)", "a.to(tl.float16)")  # so a near tie may be rounded twice
STORE = """
@triton.jit
def put(out, value):
    if len(value.shape) == 0:
        tl.store(out, value)
    else:
        tl.store(out + tl.arange(0, value.numel), tl.reshape(value, value.numel))
"""


@pytest.fixture(scope="module")
def recorded():
    return np.load(io.BytesIO(lzma.decompress((table.FIXTURES / table.TENSORS).read_bytes())))


def source_of(kernel, rows):
    """The kernel with an output of its own for each row, and a launcher."""
    head, _, body = replace(kernel, results=[]).source().partition("@triton.jit\ndef kernel(")
    parameters, _, body = body.removeprefix("results, layouts, ").partition("):")
    outs = ", ".join(f"out{i}" for i in rows)
    stores = "".join(f"    put(out{i}, {row.expression})\n" for i, (row, _) in rows.items())
    made = ", ".join(f"torch.empty({len(card)}, dtype={card.dtype})" for _, card in rows.values())
    launcher = f"""
    def launch({parameters}):
        outs = [{made}]
        kernel[(1,)](*outs, {parameters})
        return outs
    """
    definition = f"@triton.jit\ndef kernel({outs}, {parameters}):{body}\n{stores}"
    return f"import torch\n{head}{STORE}{definition}{textwrap.dedent(launcher)}"


def port_of(kernel, rows, args, folder, target):
    """The port of all the rows that are not refused, which are left in `rows`."""
    while True:
        path = folder / f"{kernel.name}_{len(rows)}.py"
        path.write_text(text := source_of(kernel, rows))
        try:
            return harness.ported(harness.traced(Source(str(path), "launch"), args), target)
        except FailureError as error:
            places = f"{error.failure.file}:{error.failure.line}: {error.failure.message}"
            lines = enumerate(text.split("\n"), 1)
            named = "".join(line for at, line in lines if f"{path}:{at}:" in places)
            refused = [i for i in rows if f"put(out{i}," in named]
            assert refused, places
            for i in refused:
                del rows[i]


def is_subnormal(tensor):
    if not tensor.is_floating_point() or tensor.itemsize == 1 or tensor.dtype == torch.float16:
        return np.zeros(tensor.shape, bool)
    size = np.abs(compare.numbers(tensor))
    return (size > 0) & (size < torch.finfo(tensor.dtype).tiny)


def on_a_cpu(kernel, result):
    """A result with the further rounding of XLA's library for a CPU."""

    def widened(more):
        own = result.ulps
        return replace(result, ulps=lambda x: (own(x) if callable(own) else own) + more(x))

    if THROUGH_EXP.fullmatch(result.expression):
        return widened(lambda x: np.abs(np.nan_to_num(x.a)).clip(0, 1100))
    if result.expression in THROUGH_FLOAT32:
        return widened(lambda x: x.a.astype(np.float32).astype(x.a.dtype) != x.a)
    if (
        result.expression == "libdevice.asin(a)"
    ):  # it halves the argument, and a subnormal is flushed
        tiny = torch.finfo(kernel.tiles["a"].dtype).tiny
        return replace(result, absolute=lambda x: 2 * tiny * (np.abs(x.a) < 2 * tiny))
    return result


def differences(kernel, result, found, card):
    """Where a port strays from the card on an element that Triton defines."""
    result = on_a_cpu(kernel, result) if jax.default_backend() == "cpu" else result
    skipped = is_subnormal(card)
    for rule in (result.undefined, result.unbounded):
        skipped |= compare.per_element(kernel, rule, len(card)).astype(bool)
    for tile in filter(np.any, map(is_subnormal, kernel.tiles.values())):
        rows = tile.reshape(len(tile), -1).any(1)
        skipped |= np.repeat(rows, len(card) // len(rows)) if len(card) >= len(rows) else False
    ours, theirs = compare.numbers(found), compare.numbers(card)
    same = (ours != ours) & (theirs != theirs)
    if " % " not in result.expression:  # elsewhere XLA settles a zero's sign in its own way
        same |= ours == theirs
    return np.flatnonzero(compare.strays(kernel, result, found, card) & ~same & ~skipped)


@pytest.mark.parametrize("name", sampled(KERNELS, "arithmetic_special_fp32", "rearrangements"))
@pytest.mark.parametrize("target", ["gpu-triton", "gpu"])
def test_a_port_follows_the_card(name, target, recorded, tmp_path):
    kernel = table.KERNELS[name]
    after = {argument: recorded[f"{name}/after/{argument}"] for argument in kernel.tensors()}
    rows = dict(enumerate(compare.outputs(kernel, after)[: len(kernel.rows)]))
    rows = {i: row for i, row in rows.items() if not any(f in row[0].expression for f in GPU_ONLY)}
    args = [*kernel.tiles.values(), *kernel.arguments.values()]
    port = port_of(kernel, rows, args, tmp_path, target)
    assert len(rows) > len(kernel.rows) / 4, "most rows are refused"
    # On a CPU, XLA would join the two constant factors of randn's angle. No kernel's compiler does.
    as_written = {"xla_disable_hlo_passes": "algsimp"} if name == "philox" else None
    arrays = harness.run(port, args, options=as_written)
    faults = []
    for (result, card), array in zip(rows.values(), arrays, strict=True):
        found = tensors.from_numpy(np.array(array))
        if len(wrong := differences(kernel, result, found, card)):
            at = wrong[:4]
            given = [compare.numbers(t)[at] for t in kernel.tiles.values() if t.shape == card.shape]
            faults.append(
                f"{result.expression}, {len(wrong)} times: for {given[:2]} the port has"
                f" {compare.numbers(found)[at]}, the card {compare.numbers(card)[at]}"
            )
    assert not faults, "\n".join(faults)
