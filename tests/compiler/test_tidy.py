"""The passes that shorten a port's text, each on a small input."""

import ast
import itertools
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

from max_evol.compiler.emit.runtime.arguments import _expect_value
from max_evol.compiler.emit.summary import write_summary
from max_evol.compiler.emit.tidy.hosts import tidy_hosts
from max_evol.compiler.emit.tidy.kernels import _without_unit_factor, shorten_fills, tidy_kernel
from max_evol.compiler.emit.tidy.launches import name_repeated_sizes
from max_evol.compiler.emit.tidy.sizes import ArraySizes
from max_evol.compiler.emit.trees import written
from max_evol.compiler.emit.twins.platforms import merge_platforms
from max_evol.compiler.host.naming import function_names
from max_evol.compiler.ir.program import Function, Program
from max_evol.compiler.notes import without_training_repeats


@pytest.mark.parametrize(
    ("tests", "text"),
    [
        (["a == d", "b == e", "c == f"], "x.shape == y.shape"),
        (["d == a", "e == b", "g == d", "h == b"], "x.shape[:2] == y.shape[:2] == z.shape"),
        (["a == d", "c == f", "f == c"], "x.shape[0] == y.shape[0] and x.shape[2] == y.shape[2]"),
        (["a == n", "d == n", "b == e", "h % 8 == 0"], "x.shape[0] == n and y.shape[0] == n and"),
    ],
)
def test_a_condition_on_shapes_holds_just_where_its_tests_do(tests, text):
    shapes = {"x": "abc", "y": "def", "z": "gh"}
    condition = ast.unparse(ArraySizes(shapes, [*"defg"], [*"abch"]).in_condition(tests))
    assert condition.startswith(text)
    for lengths in itertools.product((1, 8), repeat=9):
        sizes = dict(zip("abcdefghn", lengths, strict=True))
        arrays = {n: SimpleNamespace(shape=(*map(sizes.get, s),)) for n, s in shapes.items()}
        assert eval(condition, arrays | {"n": sizes["n"]}) == eval(" and ".join(tests), sizes)


def function(text):
    return ast.parse(textwrap.dedent(text)).body[0]


def results(tree, *args):
    names = {"lax": SimpleNamespace(cond=lambda test, a, b: a() if test else b())}
    names["pl"] = SimpleNamespace(cdiv=lambda a, b: -(-a // b))
    exec(written(tree), names)
    return names["f"](*args)


def test_a_size_is_not_read_from_an_array_that_has_been_rebound():
    text = """
    def f(x):
        x_dim0, x_dim1 = x.shape
        before = x_dim0
        x = x.T
        return before, x_dim1
    """
    tidy_hosts({"f": (host := function(text))}, ())
    assert "x_dim0" not in written(host) and results(host, np.ones((2, 3))) == (2, 3)
    launch = function(text)
    sizes = ArraySizes({"x": ["x_dim0", "x_dim1"]}, {"x_dim0", "x_dim1"})
    launch.body = sizes.in_body(launch.body[1:])
    assert "x_dim0" not in written(launch) and results(launch, np.ones((2, 3))) == (2, 3)


def test_a_rounded_size_is_named_only_where_it_is_always_computed_and_stays_the_same():
    launch = function("""
    def f(n, m, k):
        a = pl.cdiv(n, 8) * 8, pl.cdiv(n, 8) * 8 + 1, pl.cdiv(k, 4) * 4
        k = k + 4
        b = pl.cdiv(n, m) * m if m else 0
        c = m and pl.cdiv(n, m) * m + pl.cdiv(n, m) * m
        return a, b, c, pl.cdiv(n, 8) * 8, pl.cdiv(k, 4) * 4, pl.cdiv(k, 4) * 4
    """)
    before = results(launch, 9, 0, 5)
    name_repeated_sizes(launch)
    assert results(launch, 9, 0, 5) == before
    assert written(launch).count("rounded_n") == written(launch).count("rounded_") == 4


def test_the_rows_of_an_array_are_named_only_while_it_is_the_same_array():
    launch = function("""
    def f(x, y):
        n = x.shape[1]
        a = x.size // n, x.size // n, y.size // n
        y = y[:1]
        return a, x.size // n, y.size // n, y.size // n
    """)
    before = results(launch, *np.ones((2, 3, 4)))
    name_repeated_sizes(launch)
    assert results(launch, *np.ones((2, 3, 4))) == before
    assert written(launch).count("x_rows") == written(launch).count("_rows") == 4


def test_a_copy_is_dropped_only_if_nothing_else_reads_it():
    kernel = function("""
    def f(x):
        x_2 = x + 1
        x = x_2
        y_2 = x * 3
        y = y_2
        y = y + 1

        def then():
            z = y - 1 - -1
            return z

        def otherwise():
            return y_2

        z = lax.cond(x, then, otherwise)
        return x, y, y_2, z
    """)
    before = results(kernel, 4)
    tidy_kernel(kernel)
    assert "x_2" not in written(kernel) and "lambda: y, " in written(kernel)
    assert results(kernel, 4) == before


@pytest.mark.parametrize(
    ("value", "right", "wrong"), [(None, None, 0), (False, 0, 1), (True, 2, None), ("a", "a", "b")]
)
def test_an_argument_must_have_the_one_value_that_was_ported(value, right, wrong):
    _expect_value(value, first=right, value=right)
    with pytest.raises(ValueError, match=f"second was ported as {value!r} only"):
        _expect_value(value, first=right, second=wrong)


def test_the_docstring_says_once_what_holds_for_several_names():
    notes = ["Slow: `q` is copied.", "Slow: `k` is copied.", "Slow: `k` moves by rows."]
    sharding = {"forward_kernel": ["axis 0 of `q`"], "backward_kernel": [""]}
    text = write_summary(Program("a.py", None, (), "forward"), "Pallas", notes, sharding)
    assert "- Slow: each of `q` and `k` is copied.\n- Slow: `k` moves by rows.\n" in text
    assert "and so is every one for `backward_kernel`." in " ".join(text.split())


@pytest.mark.parametrize(
    ("name", "taken", "names"),
    [
        ("LigerSiLUMulFunction", [], ["liger_silu_mul_function", "liger_si_lumul_function"]),
        ("ChunkHGRNFunction", [], ["chunk_hgrn_function", "chunk_hgrnfunction"]),
        ("Fast_RoPE", [], ["fast_rope", "fast_ro_pe"]),
        ("L2NormFunction", [], ["l2_norm_function"]),
        ("_attention", [], ["_attention"]),
        ("RMSNorm", ["rms_norm"], ["rmsnorm"]),
        ("RMSNorm", ["rmsnorm"], ["rms_norm", "rmsnorm_2"]),
    ],
)
def test_a_class_is_named_by_its_words(name, taken, names):
    assert function_names(name, taken) == names


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        (["x_base = x", "x_base_in = x_base", "x_base = x_base * 2", "x = x_base - x_base_in"], 0),
        (["x_in = x", "x = x + x_in"], 0),
        (["x_in = x", "x = x + 1", "x = x * x_in"], 1),
        (["x_in = x", "if x: x = x + 1", "x = x * x_in"], 1),
        (["x_in = x", "if x > 9: x_in = 2", "x = x * x_in"], 1),
    ],
)
def test_a_host_function_reads_an_array_in_place_of_a_copy_while_it_is_the_same(lines, kept):
    host = function("\n    ".join(["def f(x):", *lines, "return x"]))
    before = results(host, 5)
    tidy_hosts({"f": host}, ())
    assert results(host, 5) == before and written(host).count(" = x\n") == kept


def test_a_specialisation_is_noted_once_for_inference_and_training():
    said = "{} is specialised on {}, because of a.py:7.".format
    notes = [said("norm_vjp", "n_2 > 8"), said("norm_fwd", "n > 8"), said("norm_vjp", "n < 99")]
    norm = Function("norm", (), (), None, (), backward="norm_vjp")
    assert without_training_repeats([norm], notes) == notes[1:]


@pytest.mark.parametrize(
    ("note", "both"),
    [
        ("Each program of {}_kernel takes a block.", "Each program of a_kernel and b_kernel takes"),
        ("With `{}_dots=False` it rounds.", "With each of `a_dots=False` and `b_dots=False` it"),
        ("Slow: `{}` (line 3) moves.", "Slow: each of `a` (line 3) and `b` (line 3) moves."),
    ],
)
def test_the_docstring_lists_whole_names(note, both):
    notes = [note.format("a"), note.format("b")]
    assert both in write_summary(Program("a.py", None, (), "forward"), "Pallas", notes, {})


@pytest.mark.parametrize(
    ("kept", "fill", "short"),
    [
        ("x.astype(jnp.float32)", "0.0", True),
        ("x.astype(jnp.float32)", "-jnp.inf", True),
        ("x.astype(jnp.float32)", "0.1", False),
        ("x", "0.0", False),
    ],
)
def test_a_widened_fill_is_a_number_only_if_that_keeps_its_value_and_type(kept, fill, short):
    wide = f"jnp.bfloat16({fill}).astype(jnp.float32)"
    shorten_fills(kernel := function(f"def f(x): return jnp.where(x > 0, {kept}, {wide})"))
    assert written(kernel).endswith(f", {fill if short else wide})")


def test_a_kernel_assigns_no_variable_to_itself_unless_a_block_needs_a_statement():
    kernel = function("def f(x):\n    x = x\n    if x:\n        x = x\n    return x")
    tidy_kernel(kernel)
    assert written(kernel) == "def f(x):\n    if x:\n        x = x\n    return x"


@pytest.mark.parametrize("cpu", [False, True])
def test_each_platform_keeps_its_own_launch_when_the_two_are_merged(cpu):
    text = """
    def f(x, y, kernel):
        if not _on_cpu():
            n = 2
            size = x * n
            out = plgpu.kernel("tuned", grid=size, name=kernel, threads=3)(x, y * n)
            out = out, kernel
        else:
            n = 1
            size = x * n
            out = plgpu.kernel("plain", grid=size, name=kernel)(x, y, *[n])
            out = out, kernel
        return out
    """
    plgpu = SimpleNamespace(kernel=lambda *a, **k: lambda *operands: (a, k, operands))
    found, merged = [], function(text)
    merge_platforms(merged)
    for tree in (function(text), merged):
        exec(written(tree), names := {"plgpu": plgpu, "_on_cpu": lambda: cpu})
        found.append(names["f"](5, 7, "k"))
    assert found[0] == found[1] and written(merged).count("plgpu.kernel") == 1


def test_the_docstring_leaves_long_conditions_to_the_checks():
    notes = [f"f is specialised on {'n == 1 and ' * 5}m, because of a.py:{n}." for n in (3, 5, 7)]
    notes.append("g is specialised on n == 1, because of a.py:9.")
    text = " ".join(write_summary(Program("a.py", None, (), "f"), "Pallas", notes, {}).split())
    assert (
        "- f is specialised because of a.py:3, a.py:5 and a.py:7. Its checks say on what." in text
    )
    assert text.count("n == 1") == 1 and notes[-1] in text


@pytest.mark.parametrize(
    ("factor", "is_dropped"),
    [("rows.astype(INDEX)", True), ("rows_int32", True), ("mask", False), ("(rows < 2)", False)],
)
def test_a_factor_of_one_is_dropped_only_beside_an_integer(factor, is_dropped):
    product = ast.parse(f"{factor} * 1", mode="eval").body
    assert (_without_unit_factor(product) is not None) == is_dropped
