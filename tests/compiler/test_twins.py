"""Code that differs in a float type or a flag is written once, and only if that changes nothing."""

import ast
import textwrap
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from max_evol.compiler.emit.runtime.arguments import _expect, _expect_type
from max_evol.compiler.emit.twins.flags import merge_flags
from max_evol.compiler.emit.twins.float_types import merge_float_types
from max_evol.compiler.emit.twins.forms import described_once, name_for_types, pullback_names
from max_evol.compiler.emit.twins.functions import KernelTraits, PortFunctions
from max_evol.compiler.emit.twins.type_match import TypeMatch

WIDENING = "def half(x_ref, y_ref):\n    y_ref[...] = x_ref[...].astype(jnp.float32) * 3"
PLAIN = "def other(x_ref, y_ref):\n    y_ref[...] = x_ref[...] * 3"


@pytest.mark.parametrize(
    ("dtype", "left"), [("float32", ["half"]), ("bfloat16", ["half", "other"])]
)
def test_a_cast_is_taken_for_idle_only_in_the_kernel_for_float32(dtype, left):
    types = {"half": "bfloat16", "other": dtype}
    traits = {name: KernelTraits("k", (each, "float32"), {}) for name, each in types.items()}
    functions = PortFunctions({"half": WIDENING, "other": PLAIN}, traits, ())
    merge_float_types(functions)
    assert list(functions.texts()) == left


BRANCH = "if t:\n    x = g()\n"


@pytest.mark.parametrize(
    ("pattern", "code", "same"),
    [
        ("y = x.astype(jnp.float32); return f(y, x)", "return f(x, x)", True),
        ("y = f(); y = y.astype(jnp.bfloat16); return y", "z = f(); w = z; return w", True),
        ("_comment('a'); return f(run=8, n=64)", "return f(run=4, n=32)", True),
        ("return f(x)", "return f(x.astype(jnp.float32))", False),
        ("y = x.astype(jnp.int32); return y", "return x", False),
        ("return x.astype(jnp.bfloat16)", "return x.astype(jnp.bfloat16)", False),
        ("return f(2)", "return f(1)", False),
        ("a, b = f(); return a", "b, a = f(); return a", False),
        ("y = x; x = f(); return y", "x = f(); return x", False),
        (f"y = x\n{BRANCH}return y", f"{BRANCH}return x", False),
        (f"y = x\n{BRANCH}return x", f"{BRANCH}return x", True),
        ("y = x\nfor i in r:\n    x = f(y)", "for i in r:\n    x = f(x)", False),
        ("y = x; return lambda x: y", "return lambda x: x", False),
        ("y = x\ndef f(x):\n    return y", "def f(x):\n    return x", False),
        ("def f(a, b):\n    return a", "def f(b, a):\n    return a", False),
        ("def f(a):\n    return a\nreturn f", "def g(b):\n    return b\nreturn g", True),
        ("return f()", "_sync(); return f()", False),
    ],
)
def test_code_is_a_pattern_at_float32_only_if_its_variables_hold_the_same(pattern, code, same):
    assert TypeMatch("jnp.float32").holds(ast.parse(pattern).body, ast.parse(code).body) is same


TYPES = {"float32": 4, "bfloat16": 2, "float16": 2}


def typed_port(tail, start="y = x * 3"):
    """A launch for each type, and a function that branches on the type, as the compiler writes."""
    texts, sides = {}, []
    for name, size in TYPES.items():
        cast = f"x = x.astype(jnp.{name})" if size == 2 else "_comment('# Kept.')"
        cast += f"\n    x = x * jnp.{name}(0.7)"
        result = f"return x, dict(vector={16 // size}), {16 // size}"
        texts[name] = f"def {name}(x, *, n):\n    x = x + n\n    {cast}\n    {result}"
        lines = [f"_expect('x', x, 1, jnp.{name})", f"n = {64 // size}", start]
        lines += [*tail.get(name, ()), f"return {name}(y, n=n)"]
        head = [f"if x.dtype == jnp.{name}:"] * (name != "float16")
        sides += [*head, *(f"{'    ' * len(head)}{line}" for line in lines)]
    return texts | {"run": "def run(x):\n" + textwrap.indent("\n".join(sides), "    ")}


@pytest.mark.parametrize(
    ("tail", "start", "branches"),
    [
        ({}, "y = x * 3", 0),
        ({"float32": ["y = -y"]}, "y = x * 3", 1),
        ({"float16": ["y = -y"]}, "y = x * 3", 1),
        ({"float32": ["y = -y"], "bfloat16": ["y = y * y"]}, "y = x * 3", 2),
        ({"bfloat16": ["y = -y"]}, "x, y = x > 0, x * 3", 1),
    ],
)
def test_each_type_computes_what_it_did_once_their_code_is_shared(tail, start, branches):
    texts = typed_port(tail, start)
    functions = PortFunctions(texts, {}, TYPES)
    merge_float_types(functions)
    merged = functions.texts()
    launch, run = merged.values()
    assert "# Kept." in launch and "vector" not in run
    assert run.count("x * 3") == run.count("_expect(") == 1 and run.count("if ") == branches
    helpers = {"jnp": jnp, "_expect": _expect, "_expect_type": _expect_type, "_comment": str}
    before, after = SimpleNamespace(**helpers), SimpleNamespace(**helpers)
    exec("\n".join(texts.values()), vars(before))
    exec("\n".join(merged.values()), vars(after))
    for dtype in TYPES:
        x = jnp.array([0.3, -1.7], dtype)
        assert repr(after.run(x)) == repr(before.run(x))
    with pytest.raises(TypeError, match="float32 or bfloat16 or float16"):
        after.run(jnp.arange(2))


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [("f(vector=8)", "f(vector=4)", 1), ("f(128)", "f(64)", 2), ("x.astype(jnp.float32)", "x", 2)],
)
def test_launches_that_name_no_type_may_differ_in_their_vectors_alone(first, second, count):
    texts = {"a": f"def a(x):\n    return {first}", "b": f"def b(x):\n    return {second}"}
    merge_float_types(functions := PortFunctions(texts, {}, texts))
    assert len(functions.texts()) == count


def test_a_form_is_named_for_all_that_sets_it_apart():
    types = ["jnp.float32", "jnp.float16"]
    assert name_for_types("k_float16_causal", types) == "k_float16_or_float32_causal"
    assert name_for_types("k_bfloat16", ["jnp.bfloat16", "jnp.float16"]) == "k_16_bit"
    assert name_for_types("k_float32", [*types, "jnp.bfloat16"]) == "k_float32"
    text = "def b(): go(), step()\ndef b_2(): go(), step_float32()\ndef b_4(): other()"
    names = pullback_names(ast.parse(text).body, ["go", "step", "step_float32", "other"])
    assert dict(names) == {"b_2": "b_float32", "b_4": "b"}


def test_a_launch_serves_the_types_of_the_merged_code_that_calls_it():
    texts = {f"b_{t}": f"def b_{t}(x):\n    return go(x, jnp.{t})" for t in ("bfloat16", "float16")}
    texts = {"go": "def go(x, to):\n    return x", "other": "def other():\n    pass"} | texts
    served = merge_float_types(PortFunctions(texts, {}, texts))
    assert served["go"] == {"jnp.bfloat16", "jnp.float16"} and "other" not in served


def test_a_long_comment_stands_in_the_first_form_of_its_kernel():
    lines = ["", "_comment('# One')", "_comment('# two.')", "x = 1", "_comment('# [M]')", "y = x"]
    body = "\n    ".join(lines)
    traits = {name: KernelTraits(name[0], (), {}) for name in ("k", "k_2", "other")}
    texts = described_once({name: f"def {name}():{body}" for name in traits}, traits)
    assert [text.count("_comment") for text in texts.values()] == [3, 1, 3]


KERNEL = """
def {}(x):
    y = x + 1
    z = y * 2
    w = z - x

    def step(i):
        {}
        return y + i

    return step(3) + z + w
"""


@pytest.mark.parametrize("extra", ["i = -i", "y = i * i"], ids=["its own", "hides the outer y"])
def test_a_merged_kernel_is_each_kernel_under_its_flag(extra):
    texts = {"on": KERNEL.format("on", extra), "off": KERNEL.format("off", "pass")}
    texts["run"] = textwrap.dedent("""
        def run(x, flag):
            if not flag:
                return off(x)
            return on(x)
    """)
    traits = {name: KernelTraits("k", (), {"FLAG": name == "on"}) for name in ("on", "off")}
    functions = PortFunctions(texts, traits, ())
    merge_flags(functions)
    merged = functions.texts()
    assert list(merged) == ["on", "run"]
    assert "return on(x, FLAG=flag)" in merged["run"]
    before, after = {}, {}
    exec("\n".join(texts.values()), before)
    exec("\n".join(merged.values()), after)
    for flag in (True, False):
        assert after["run"](5, flag) == before["run"](5, flag)
