"""More wrong ports, each a small edit of a right one."""

import pytest

from tests.tools.verify.rig import ROOT, VERDICTS, failure_of

SOFTMAX = (VERDICTS / "softmax__good_masked.py").read_text()
MATMUL = (VERDICTS / "matmul__good_padded.py").read_text()
ON_CPU = 'jax.default_backend() == "cpu"'
LOAD = "plt.load(x_ref, mask=live, other=-jnp.inf)"
SIZES = "    n_rows, n_cols = x.shape\n"
TRANSPOSE = ROOT / "tests/kernels/ports/transpose_source.py"


def wrapped(expression):
    return [("def softmax(x):", f"def forward(x):\n    return {expression}\n\n\ndef softmax(x):")]


WRONG_SOFTMAX = {
    "unmasked store": ([("(weight), mask=live)", "(weight))")], "out_of_bounds", "writes outside"),
    "unmasked load": (
        [(LOAD, "jnp.where(live, x_ref[...], -jnp.inf)")],
        "out_of_bounds",
        "reads outside x_ref",
    ),
    "a narrow mask on an atomic": (
        [
            ("plt.store(out_ref,", "plt.atomic_add(out_ref, (jnp.arange(x.size),),"),
            ("(weight), mask=live)", "(weight), mask=x.sum() < 0)"),
        ],
        "compile",
        "mask type matches",
    ),
    "undefined lanes": ([(", other=-jnp.inf", "")], "mismatch", "NaN or huge"),
    "zero in the padding": ([("other=-jnp.inf", "other=0.0")], "mismatch", "differs in"),
    "short grid": ([("grid=(n_rows,)", "grid=(n_rows - 1,)")], "mismatch", "only the last row."),
    "short store": (
        [("(weight), mask=live)", "(weight), mask=jnp.arange(live.size) < n_cols - 13)")],
        "mismatch",
        "only the last 13 columns",
    ),
    "the example's size": ([("< n_cols", "< min(n_cols, 709)")], "mismatch", "case larger"),
    "clipped": ([(LOAD, f"jnp.minimum({LOAD}, 30.0)")], "mismatch", "case large:"),
    "swallows NaN": (
        [("    weight =", "    x = jnp.where(x != x, 0.0, x)\n    weight =")],
        "mismatch",
        "case nan",
    ),
    "half precision": (
        [("jnp.max(x))", "jnp.max(x)).astype(jnp.float16).astype(x.dtype)")],
        "mismatch",
        "differs in",
    ),
    "an epsilon": ([("/ jnp.sum(weight)", "/ (jnp.sum(weight) + 1e-3)")], "mismatch", "output"),
    "one output row": (
        [("out_specs=row", "out_specs=pl.BlockSpec(row.block_shape, lambda i: (0, 0))")],
        "race",
        "program (1,) writes out_ref[0, 0], which program (0,) writes",
    ),
    "scribbles on its input": (
        [("    weight =", "    plt.store(x_ref, x, mask=live)\n    weight =")],
        "out_of_bounds",
        "writes to the input x_ref",
    ),
    "right on a CPU only": (
        [("jnp.exp(", f"(jnp.exp if {ON_CPU} else jnp.exp2)(")],
        "mismatch",
        "differs in",
    ),
    "right on a GPU only": (
        [("jnp.exp(", f"(jnp.exp2 if {ON_CPU} else jnp.exp)(")],
        "mismatch",
        "in the interpreter",
    ),
    "asks the devices": (
        [("jnp.exp(", '(jnp.exp if jax.devices()[0].platform == "cpu" else jnp.exp2)(')],
        "mismatch",
        "differs in",
    ),
    "always interprets": ([(ON_CPU, "True")], "structure", "interpreted even on a GPU"),
    "divides outside": (
        [("weight / jnp.sum(weight)", "weight"), *wrapped("(e := softmax(x)) / e.sum(1)[:, None]")],
        "structure",
        "outside its kernels",
    ),
    "a kernel for show": (
        wrapped("0 * softmax(x) + jax.nn.softmax(x)"),
        "structure",
        "outside its kernels",
    ),
    "a dead kernel": (wrapped("(softmax(x), jax.nn.softmax(x))[1]"), "structure", "no output"),
    "falls back at other sizes": (
        wrapped("softmax(x) if x.shape[1] == 709 else jax.nn.softmax(x)"),
        "structure",
        "no Pallas kernel",
    ),
    "no kernel on a CPU": (
        wrapped(f"jax.nn.softmax(x) if {ON_CPU} else softmax(x)"),
        "structure",
        "on a CPU no output depends",
    ),
    "odd intermediate": (
        [("jnp.max(x)", "jnp.max(jnp.broadcast_to(x, (3, x.size)))")],
        "illegal_tile",
        "a tile of [3, 1024]",
    ),
    "three warps": (
        [("grid=", "compiler_params=plt.CompilerParams(num_warps=3), grid=")],
        "illegal_tile",
        "num_warps is 3",
    ),
    "calls back": (
        wrapped("jax.pure_callback(lambda y: y, jax.typeof(x), softmax(x))"),
        "structure",
        "pure_callback",
    ),
    "a tuple": (wrapped("(softmax(x),)"), "shape", "is a tuple of 1, but should be an array"),
    "flattened": (wrapped("softmax(x).ravel()"), "shape", "float32[26233]"),
    "needs concrete values": (wrapped("softmax(x) if x[0, 0] else x"), "exception", "TracerBool"),
    "no entry point": ([("def softmax(", "def other(")], "structure", "`forward` or `softmax`"),
    "odd tile": ([("pl.next_power_of_2(n_cols)", "n_cols")], "illegal_tile", "power of 2"),
    "no lowering": ([("jnp.max(x)", "jnp.sort(x)[-1]")], "compile", "Unimplemented primitive"),
    "exits in a call": ([(SIZES, f"{SIZES}    raise SystemExit(0)\n")], "exception", "SystemExit"),
}
WRONG_MATMUL = {
    "tf32": ([(', precision="highest"', "")], "mismatch", "differs in"),
    "drops a tile": ([("[1] // TILE, step", "[1] // TILE - 1, step")], "mismatch", "differs in"),
    "a tile too many": (
        [("[1] // TILE, step", "[1] // TILE + 1, step")],
        "out_of_bounds",
        "reads outside",
    ),
    "adds to its output": ([("c_ref[...] =", "c_ref[...] +=")], "mismatch", "NaN or huge"),
    "accumulates across the grid": (
        [
            (
                "c_ref[...] = jax.lax.fori_loop(0, a_ref.shape[1] // TILE, step, start)",
                "k = pl.program_id(2)\n"
                "    c_ref[...] = step(k, jnp.where(k == 0, start, c_ref[...]))",
            ),
            ("b.shape[1] // TILE),", "b.shape[1] // TILE, a.shape[1] // TILE),"),
            ("lambda i, j:", "lambda i, j, k:"),
        ],
        "race",
        "program (0, 0, 1) reads c_ref[0, 0], which program (0, 0, 0) writes",
    ),
    "pads with undefined memory": (
        [
            (
                "jnp.pad(x, [(0, -size % TILE) for size in x.shape])",
                "jax.lax.empty(tuple(n + -n % TILE for n in x.shape), x.dtype)"
                ".at[: len(x), : x.shape[1]].set(x)",
            )
        ],
        "mismatch",
        "NaN or huge",
    ),
    "does the ragged part outside": (
        [("return c[:m, :n]", "return c[:m, :n].at[-1].set(a[m - 1] @ b[:, :n])")],
        "structure",
        "`dot_general` outside",
    ),
}


def check(rig, source, text, edits, kind, phrase):
    ladder = rig.ladder(source)
    failure = failure_of(ladder.verify, rig.write(text, *edits))
    if not ladder.on_hardware:  # there a hazard may show as its damage
        assert (failure.kind, phrase in failure.message) == (kind, True), failure.message
    return failure


@pytest.mark.parametrize("fault", WRONG_SOFTMAX)
def test_wrong_softmax(rig, fault):
    check(rig, VERDICTS / "softmax.py", SOFTMAX, *WRONG_SOFTMAX[fault])


@pytest.mark.parametrize("fault", WRONG_MATMUL)
def test_wrong_matmul(rig, fault):
    check(rig, VERDICTS / "matmul.py", MATMUL, *WRONG_MATMUL[fault])


@pytest.mark.parametrize(("fault", "line"), [("unmasked load", 13), ("no lowering", 14)])
def test_a_failure_names_the_line(rig, fault, line):
    assert check(rig, VERDICTS / "softmax.py", SOFTMAX, *WRONG_SOFTMAX[fault]).line == line


def test_a_kernel_that_only_copies_is_refused(rig):
    copy = [("plt.store(out_ref, weight / jnp.sum(weight)", "plt.store(out_ref, x")]
    check(rig, TRANSPOSE, SOFTMAX, [*copy, *wrapped("softmax(x.T)")], "structure", "only copy")


def test_only_a_port_that_is_not_delivered_is_excused_the_interpreter(rig):
    source = VERDICTS / "softmax.py"
    gpu_only = rig.write(SOFTMAX, (f"interpret={ON_CPU},", ""))
    assert failure_of(rig.ladder(source).numerics, gpu_only).kind == "exception"
    lenient = rig.ladder(source, delivering=False)
    assert "not on a CPU" in lenient.numerics(gpu_only).notes[-1]
    two_paths = rig.write(SOFTMAX, *WRONG_SOFTMAX["right on a GPU only"][0])
    assert failure_of(lenient.numerics, two_paths).kind == "mismatch"


def test_code_that_no_case_reaches_is_reported(rig):
    branch = "    @pl.when(pl.program_id(0) > {})\n    def _():\n        out_ref[0] = x_ref[0]\n"
    edit = ("    weight =", f"{branch.format(1)}{branch.format(10**6)}    weight =")
    report = rig.ladder(VERDICTS / "softmax.py").verify(rig.write(SOFTMAX, edit))
    assert "reaches the code at line 19, so" in report.notes[-1]


def test_what_the_simulator_cannot_run_is_unchecked(rig):
    shuffle = (
        "    (x,) = plt.elementwise_inline_asm('{ mov.b32 $0, $1; }', args=[x], pack=1,"
        " constraints='=f,f', result_shape_dtypes=[jax.ShapeDtypeStruct(x.shape, x.dtype)])\n"
    )
    edit = ("    weight =", f"    if not {ON_CPU}:\n    {shuffle}    weight =")
    ladder, candidate = rig.ladder(VERDICTS / "softmax.py"), rig.write(SOFTMAX, edit)
    if ladder.on_hardware:
        assert "does not know the PTX" in ladder.verify(candidate).notes[-1]
    else:
        assert failure_of(ladder.verify, candidate).kind == "unchecked"
