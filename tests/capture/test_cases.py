"""Which variations are made, and what their references hold."""

from pathlib import Path

import numpy as np
import pytest
import torch

from max_evol.capture import data, replay
from max_evol.capture.call import CallInputs
from max_evol.capture.cases import CaseSet
from max_evol.capture.cuda_shim import has_gpu
from max_evol.capture.load import load
from max_evol.capture.records import Source
from max_evol.capture.reference import ReferenceRun


def rows(line="tl.store(out + at, x * 2, mask=live)", block="triton.next_power_of_2(n)"):
    return f"""
    @triton.jit
    def kernel(source, out, n, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        at, live = tl.program_id(0) * n + i, i < n
        x = tl.load(source + at, mask=live)
        {line}

    def launch(x, out=None):
        out, n = torch.empty_like(x) if out is None else out, x.shape[-1]
        kernel[(x.numel() // n,)](x, out, n, {block})
        return out
    """


def model(inputs="[torch.randn(6, 40)]", forward="launch(*args)", init="pass"):
    return f"""
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            {init}

        def forward(self, *args):
            return {forward}

    def get_inputs():
        return {inputs}
    """


def by_name(captured):
    return {case.name: case for case in captured.cases}


def sizes(captured):
    return [
        [leaf.shape for leaf in data.leaves(c.args)] for c in captured.cases if c.purpose == "size"
    ]


def test_a_seed_replays_and_another_gives_other_data(capture, write):
    path = write(rows(), model())
    first, again, other = (
        [data.load(case.inputs_file)["arg0"].tobytes() for case in capture(path, seed=seed).cases]
        for seed in (5, 5, 600)
    )
    assert first == again
    assert len(set(first + other)) == len(first + other)


def test_values_cover_magnitudes_and_what_is_not_finite(capture, write):
    cases = by_name(capture(write(rows(), model())))
    x = {name: data.load(case.inputs_file)["arg0"] for name, case in cases.items()}
    assert x["large"].max() > 100 and np.abs(x["tiny"]).max() < 0.01 and x["negative"].max() < -50
    assert np.isnan(x["nan"]).any() and np.isinf(x["infinity"]).any() and (x["ties"] == 0).any()
    for name, case in cases.items():
        np.testing.assert_array_equal(data.load(case.reference_file)["out"], 2 * x[name])
        assert Path(case.inputs_file).parent != Path(case.reference_file).parent


def test_a_magnitude_that_overflows_the_source_is_dropped(capture, write):
    captured = capture(write(rows("tl.store(out + at, tl.exp(x * 20), mask=live)"), model()))
    assert "large" not in by_name(captured)
    assert captured.dropped["large"] == "the source's output is no longer finite"


@pytest.mark.parametrize(
    "line",
    [
        "tl.store(out + at, x, mask=live)",
        "j = tl.arange(0, 1024); tl.store(out + tl.program_id(0) * n + j, tl.sum(x), mask=j < n)",
    ],
    ids=["unwritten output", "unread input"],
)
def test_sizes_stay_within_a_fixed_block(capture, write, line):
    found = sizes(capture(write(rows(line, block=64), model("[torch.randn(6, 60)]"))))
    assert len(found) >= 2 and max(x[1] for (x,) in found) <= 64


def test_sizes_suit_every_autotune_config(capture, write):
    source = """
    @triton.autotune([triton.Config({"B": b}) for b in (1, 32)], key=["n"])
    @triton.jit
    def kernel(x, out, n, B: tl.constexpr):
        at = tl.program_id(0) * B + tl.arange(0, B)
        tl.store(out + at, tl.load(x + at))

    def launch(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(len(x), meta["B"]),)](x, out, len(x))
        return out
    """
    found = sizes(capture(write(source, model("[torch.randn(96)]"))))
    assert len(found) >= 2 and all(x[0] % 32 == 0 for (x,) in found)


def test_named_sizes_vary_apart_and_the_models_own_stay(capture, write):
    names = "batch = 16\nheads, width = 16, 16\nshape = (batch, heads, width)\n"
    init = "self.norm = torch.nn.LayerNorm(width)"
    path = write(
        names, rows(), model("[torch.randn(shape)]", "launch(args[0] * self.norm.weight)", init)
    )
    captured = capture(path)
    found = [x for (x,) in sizes(captured)]
    assert all(shape[2] == 16 for shape in found) and any(shape[0] != shape[1] for shape in found)
    seed = by_name(captured)["seed"]
    (x,), parameters = replay.torch_call(seed)
    assert sorted(parameters) == ["norm_bias", "norm_weight"]
    assert all(value.std() > 0 for value in parameters.values())
    expected = 2 * x * parameters["norm_weight"]
    np.testing.assert_array_equal(data.load(seed.reference_file)["out"], expected.cpu())


def test_a_batch_varies_although_it_equals_the_models_width(capture, write):
    init = "self.w = torch.nn.Parameter(torch.ones(8))"
    found = sizes(
        capture(write(rows(), model("[torch.randn(8, 8)]", "launch(args[0] * self.w)", init)))
    )
    assert len({x[0] for (x,) in found}) >= 2 and {x[1] for (x,) in found} == {8}


def test_a_size_that_many_axes_share_is_not_stretched_past_memory(capture, write):
    inputs = "[torch.randn([len('no digit')] * len('four'))]"
    captured = capture(write(rows(), model(inputs)))
    assert len(sizes(captured)) >= 2 and "long" not in by_name(captured)


def test_check_inputs_replace_derived_sizes(capture, write):
    given = "def get_check_inputs():\n    return [[torch.randn(2, 3)], [torch.randn(4, 5)]]\n"
    captured = capture(write(rows(), model(), given))
    assert [c.args[0].shape for c in captured.cases if c.purpose == "given"] == [(2, 3), (4, 5)]
    assert not sizes(captured)


def test_a_heavy_example_is_varied_at_a_smaller_size(capture, write, monkeypatch):
    monkeypatch.setattr("max_evol.capture.forward_cases._HEAVY_WORK", 1)
    monkeypatch.setattr("max_evol.capture.sizes._LIGHT_ELEMENTS", 5000)
    cases = by_name(capture(write(rows(), model("[torch.randn(128, 128)]"))))
    assert cases["example"].args[0].shape == (128, 128)
    assert cases["large"].args[0].shape == cases["seed"].args[0].shape == (64, 64)


@pytest.mark.skipif(has_gpu(), reason="a GPU gets the data")
def test_benchmark_inputs_have_shapes_and_no_data(capture, write):
    bench = """
    def get_bench_inputs():
        lengths = torch.tensor([2**20, 2**20], device="cuda").tolist()
        return [(torch.randn(sum(lengths), 2**19).cuda() * torch.ones(1)).half()]
    """
    case = capture(write(rows(), model(), bench)).bench
    assert (case.args[0].shape, case.args[0].dtype) == ((2**21, 2**19), "float16")
    assert case.inputs_file is case.outputs is None


def test_unwritten_and_raced_elements_are_not_defined(capture, write):
    line = "tl.store(out + at, x, mask=live & (i > 1)); tl.store(out, tl.sum(x))"
    captured = capture(write(rows(line), model()))
    assert captured.dropped["undefined"].startswith("12 of")
    defined = data.load(captured.cases[0].reference_file)["out.defined"]
    assert defined[:, 2:].all() and not defined[:, :2].any()


def test_arguments_written_in_place_follow_what_is_returned(capture, write):
    inputs = "[torch.randn(6, 40), torch.zeros(6, 40), torch.ones(2), torch.ones(3)]"
    case = capture(
        write(rows(), model(inputs, "launch(*args[:2]).sum() + args[3].add_(1)[0]"))
    ).cases[0]
    assert [leaf.shape for leaf in case.outputs.items] == [(), (6, 40), (3,)]
    before, after = data.load(case.inputs_file), data.load(case.reference_file)
    assert not before["arg1"].any() and (after["out_1"] == 2 * before["arg0"]).all()


def test_the_precise_run_skips_rounding_between_kernels_but_not_to_fp8(capture, write):
    inputs = "[torch.randn(6, 40).bfloat16()]"
    line = "tl.store(out + at, x * x, mask=live)"
    case = capture(write(rows(line), model(inputs, "launch(launch(*args))"))).cases[0]
    x, arrays = data.load(case.inputs_file)["arg0"].astype(float), data.load(case.reference_file)
    assert case.precision == "bfloat16"
    np.testing.assert_allclose(arrays["out.precise"], x**4, rtol=1e-7)
    assert 1e-3 < np.abs(arrays["out"].astype(float) / x**4 - 1).max() < 2e-2

    line = "tl.store(out + at, x.to(tl.float8e4nv).to(tl.float32), mask=live)"
    arrays = data.load(capture(write(rows(line), model())).cases[0].reference_file)
    np.testing.assert_array_equal(arrays["out.precise"], arrays["out"])


def test_a_function_takes_its_inputs_from_texts(capture, write):
    path = write(
        rows(), "def lookup(table, ids, scale):\n    return launch(table[ids] * scale).exp()\n"
    )
    inputs = ["torch.bfloat16[50, 12]", "I32[7]=0..49", "0.5"]
    captured = capture(f"{path}:lookup", *inputs, bench=["bf16[500,64]", "i32[90]", "0.5"])
    assert (captured.name, captured.launchers) == ("lookup", ("lookup", "launch"))
    assert captured.operations == ("mul",) and {"index", "exp"} <= set(captured.host_operations)
    assert captured.bench.args[0].shape == (500, 64)
    assert by_name(captured)["scalars"].args[2].value == 0.375
    assert len({table[0] for table, _ in sizes(captured)}) == 4


def test_a_precise_run_is_withheld_where_the_gpu_disagrees_with_the_evaluator(write):
    loaded = load(Source(str(write(rows(), model()))))
    x = torch.randn(6, 40)
    agreed, disputed = (ReferenceRun(loaded, CallInputs((x,), {}), 10**9) for _ in range(2))
    disputed.answer = ReferenceRun(loaded, CallInputs((-x,), {}), 10**9).first
    assert "out.precise" in agreed.arrays() and "out.precise" not in disputed.arrays()


def test_an_invented_size_is_left_out_where_the_gpu_disagrees_on_most(write, tmp_path):
    loaded = load(Source(str(write(rows(), model()))))

    def run(x):
        return ReferenceRun(loaded, CallInputs((x,), {}), 10**9)

    kept, x = CaseSet(run(torch.randn(6, 40)), tmp_path, 0), torch.randn(3, 50)
    disputed = run(x)
    disputed.answer = run(-x).first
    found = kept.keep_sizes("size", [("bad", disputed), ("good", run(x))], 0)
    assert [each.case.name for each in found] == [case.name for case in kept.cases] == ["good"]
    assert "rounding" in kept.dropped["bad"]


def test_buffers_that_the_model_updates_are_outputs_and_are_put_back(capture, write):
    init = "self.norm = torch.nn.BatchNorm1d(40)"
    captured = capture(write(rows(), model(forward="launch(self.norm(*args))", init=init)))
    assert [leaf.shape for leaf in captured.cases[0].outputs.items] == [(6, 40), (40,), (40,), ()]
    assert not load(captured.source).parameters["norm_running_mean"].any()


@pytest.mark.parametrize("dtype", ["bool", "u8", "u32", "i64", "fp8", "f64"])
def test_every_dtype_survives_the_round_trip(capture, write, dtype):
    path = write(rows("tl.store(out + at, x, mask=live)"))
    captured = capture(f"{path}:launch", f"{dtype}[6,40]")
    assert len(captured.cases) >= 5
    for case in captured.cases:
        x, out = data.load(case.inputs_file)["arg0"], data.load(case.reference_file)["out"]
        assert out.dtype == x.dtype and len(np.unique(x.astype(float))) > 1
        np.testing.assert_array_equal(out.astype(float), x.astype(float))


def test_the_precise_run_makes_the_hosts_sums_in_float64(capture, write):
    inputs = "[torch.randn(6, 4000)]"
    case = capture(write(rows(), model(inputs, "launch(args[0] @ args[0].T)"))).cases[0]
    x, arrays = data.load(case.inputs_file)["arg0"].astype(float), data.load(case.reference_file)
    np.testing.assert_allclose(arrays["out.precise"], 2 * x @ x.T, rtol=2**-24)
    assert (arrays["out"] != arrays["out.precise"]).any()


@pytest.mark.parametrize(("off", "kept"), [(2**-20, True), (0, False), (2**-12, False)])
@pytest.mark.parametrize(
    "total",
    [None, "sum(1, True)", "cumsum_(1)[:, 1:]", "add_(-1)[:, :1].clone()", "float().sum(1, True)"],
)
def test_only_what_all_but_lies_on_a_tie_crosses_a_hosts_sum_unrounded(write, off, kept, total):
    """The value is 1 + 2**-8 + `off`, and bfloat16 has 1 and 1 + 2**-7."""
    line = "tl.store(out + at, x.to(tl.float32) - 1, mask=live)"
    call = "launch(args[0].sum(1, True))"
    x = torch.tensor([[1, 2**-8, off]]).bfloat16()
    if total:  # the kernel rounds it, and the host takes 1 away
        line = "tl.store(out + at, x, mask=live)"
        call = f"launch(args[0], torch.empty_like(args[0]).bfloat16()).{total}"
        x = torch.tensor([[1 + 2**-8 + off, -1]])
    loaded = load(Source(str(write(rows(line), model(forward=call)))))
    arrays = ReferenceRun(loaded, CallInputs((x,), {}), 10**9).arrays()
    assert arrays["out"].item() == (2**-7 if off else 0)
    assert arrays["out.precise"].item() == pytest.approx(
        2**-8 if kept else arrays["out"].item(), 1e-3
    )


def test_so_does_what_the_host_casts(write):
    call = "launch(args[0]).bfloat16().sum(1, True)"
    loaded = load(Source(str(write(rows("tl.store(out + at, x, mask=live)"), model(forward=call)))))
    x = torch.tensor([[1 + 2**-8 + 2**-20, -1], [1 + 2**-8 + 2**-12, -1]])
    arrays = ReferenceRun(loaded, CallInputs((x,), {}), 10**9).arrays()
    assert arrays["out"].ravel().tolist() == [2**-7, 2**-7]
    assert arrays["out.precise"].ravel().tolist() == pytest.approx([2**-8, 2**-7], 1e-3)
