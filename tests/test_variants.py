"""A port from one `--input` line serves other types, flags and traced numbers, and says which."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.experimental.pallas.fuser  # or the first lowering does, and adds to every jit's key
import jax.numpy as jnp
import numpy as np
import pytest

import max_evol

pytestmark = pytest.mark.slow

KERNELS = Path(__file__).parent / "kernels"
ROPE = f"{KERNELS / 'launchers/decode_rotary.py'}:rope"
NORM = f"{KERNELS / 'gradients/rms_train.py'}:norm"
OPTIONS = {"narrow": False, "seed": 1, "effort": "none"}
ROPE_INPUTS = ["bf16[8,64]", "f32[32,32]", "f32[32,32]", "5", "0.5"]
TRANSFORMATIONS = {
    "vmap",
    "shard_map",
    "automatic mesh",
    "explicit mesh",
    "export",
    "traced floats",
}


def imported(path):
    spec = importlib.util.spec_from_file_location(f"port{abs(hash(path))}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def holding(result):
    return {each.name for each in result.properties if each.holds}


def rotated(x, cos, sin, offset, scale, conjugate):
    (a, b), rows = np.split(x.astype("f"), 2, 1), slice(offset, offset + len(x))
    cos, sin = cos[rows], -sin[rows] if conjugate else sin[rows]
    return scale * np.concatenate([a * cos - b * sin, a * sin + b * cos], 1)


@pytest.mark.parametrize("target", ["gpu", "gpu-triton"])
def test_one_port_serves_each_type_and_flag_and_a_traced_offset(tmp_path, target):
    result = max_evol.port(ROPE, inputs=ROPE_INPUTS, target=target, out=tmp_path, **OPTIONS)
    assert result.exit_code == 0
    singles = {"float16", "float32", "traced offset", "conjugate=True"}
    assert holding(result) >= TRANSFORMATIONS | singles
    assert json.loads((tmp_path / "result.json").read_text())["properties"][0]["holds"]
    text = result.module.read_text()
    assert text.count("\ndef rope_kernel") == text.count("\ndef launch_") == 2
    draw = np.random.default_rng(0).standard_normal
    x, cos, sin = (draw(shape, np.float32) for shape in [(4, 64), (32, 32), (32, 32)])
    rope = jax.jit(imported(result.module).rope, static_argnames="conjugate")
    for dtype, conjugate in [(jnp.bfloat16, True), (jnp.float16, False), (jnp.float32, True)]:
        for offset, scale in [(0, 1.0), (17, 0.25)]:
            got = rope(x.astype(dtype), cos, sin, offset, scale, conjugate=conjugate)
            want = rotated(x.astype(dtype), cos, sin, offset, scale, conjugate)
            assert got.dtype == dtype
            np.testing.assert_allclose(got.astype("f"), want, float(jnp.finfo(dtype).eps), 1e-5)
    assert rope._cache_size() == 3
    # Tables whose rows are no multiple of the head's half were traced in bfloat16 alone.
    odd = [draw(shape, np.float32) for shape in [(3, 32), (23, 23), (23, 23)]]
    flat = [table.reshape(-1)[: 33 * 16].reshape(33, 16) for table in odd[1:]]
    want = rotated(odd[0], *flat, 5, 1.0, False)
    np.testing.assert_allclose(rope(*odd, 5, 1.0), want, 1e-6, 1e-5)


def test_verify_holds_a_port_to_the_variants_that_it_lists(tmp_path):
    options = {"inputs": ROPE_INPUTS, "target": "gpu-triton"} | OPTIONS
    port = max_evol.port(ROPE, out=tmp_path, **options).module
    text = port.read_text()
    assert "sin = -sin" in text
    port.write_text(text.replace("sin = -sin", "sin = sin"))
    failure = max_evol.verify(ROPE, port, **options).failure
    assert failure.kind == "mismatch" and "conjugate_True" in failure.evidence["case"]


def test_the_delivered_test_covers_gradients_and_a_fault_on_a_mesh_is_found(tmp_path):
    options = {"inputs": ["bf16[8,128]", "bf16[128]"], "target": "gpu-triton"} | OPTIONS
    result = max_evol.port(NORM, out=tmp_path, **options)
    assert holding(result) >= TRANSFORMATIONS | {"checkpoint", "float16", "float32"}
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", result.tests]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    for name in ("when_transformed[explicit mesh]", "variant_float16_example_gradient]"):
        assert f"{name} PASSED" in done.stdout
    text = result.module.read_text()
    assert "lax.psum(x, n) if n else x" in text
    result.module.write_text(text.replace("lax.psum(x, n) if n else x", "2 * x"))
    wrong = max_evol.verify(NORM, result.module, **options)
    assert wrong.status == "failed" and "a plain call is right, but under" in wrong.failure.message
    assert "vmap" in holding(wrong) and "automatic mesh" not in holding(wrong)


NARROWER_IN_FLOAT32 = """
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(a, b, c, K, ROWS: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 64)
    total = tl.zeros((ROWS, 64), tl.float32)
    for k in range(0, K, 64):
        left = tl.load(a + rows[:, None] * K + k + cols[None, :])
        total += tl.dot(left, tl.load(b + (k + cols)[:, None] * 64 + cols[None, :]))
    tl.store(c + rows[:, None] * 64 + cols[None, :], total)

class Model(torch.nn.Module):
    def forward(self, a, b):
        assert len(a) % 128 == 0 and len(b) % 64 == 0
        c, rows = a.new_empty(len(a), 64), 32 if a.dtype == torch.float32 else 128
        kernel[(len(a) // rows,)](a, b, c, len(b), rows)
        return c

def get_inputs():
    return [torch.randn(256, 128).bfloat16(), torch.randn(128, 64).bfloat16()]

def get_bench_inputs():
    return [torch.randn(32768, 2048).bfloat16(), torch.randn(2048, 64).bfloat16()]
"""


def test_a_type_whose_tiles_do_not_suit_the_schedule_goes_by_lane(tmp_path):
    (source := tmp_path / "narrower.py").write_text(NARROWER_IN_FLOAT32)
    result = max_evol.port(source, target="gpu", out=tmp_path / "port", **OPTIONS)
    text = result.module.read_text()
    assert "num_threads=3" in text and "_launch(" in text
    assert holding(result) >= {"float16", "float32"}
