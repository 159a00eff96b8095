"""Several sizes to tune for, from a case file or from `--bench-input`."""

import dataclasses

import pytest

from max_evol.capture import run
from max_evol.capture.records import BenchSize
from max_evol.capture.spec import bench_groups, parse_source
from tests.capture.forms import KERNEL

CASE_FILE = """
class Model(torch.nn.Module):
    forward = staticmethod(scaled)

def get_inputs():
    return [torch.randn(20)]

def get_bench_inputs():
    return {}
"""

pytestmark = pytest.mark.usefixtures("own_calls_only")


def test_a_case_file_names_its_sizes(write, tmp_path):
    sizes = "{'long': [torch.randn(4096), 3.0], 64: [torch.randn(64)]}"
    source = parse_source(str(write(KERNEL, CASE_FILE.format(sizes))))
    for at, shape in enumerate([(4096,), (64,)]):
        found = run.capture(dataclasses.replace(source, bench_size=at), str(tmp_path / str(at)), 1)
        assert found.bench.args[0].shape == shape
        assert found.bench_sizes == (BenchSize("long", ((4096,),)), BenchSize("64", ((64,),)))


def test_one_named_size_is_the_benchmark(capture, write):
    found = capture(write(KERNEL, CASE_FILE.format("{'long': [torch.randn(4096)]}")))
    assert (found.bench.args[0].shape, found.bench_sizes) == ((4096,), ())


def test_sizes_of_the_same_shapes_are_refused(refused, write):
    sizes = "{'a': [torch.randn(64), 2.0], 'b': [torch.randn(64), 3.0]}"
    failure = refused(write(KERNEL, CASE_FILE.format(sizes)))
    assert failure.kind == "usage" and "a and b have the same shapes" in failure.message


def test_an_argument_that_comes_again_starts_another_size(capture, write):
    found = capture(f"{write(KERNEL)}:scaled", "f32[20]", bench=["x=f32[4096]", "x=f32[64]"])
    assert found.bench_sizes == (BenchSize("size1", ((4096,),)), BenchSize("size2", ((64,),)))


@pytest.mark.parametrize(
    ("inputs", "groups"),
    [
        ("1 2", ["3 4", "5 6"]),
        ("x=1 y=2", ["x=3 y=4", "y=5", "y=6 x=7"]),
        ("1 y=2", ["3 y=4", "5"]),
        ("x=1 y=2", ["3 4"]),
    ],
)
def test_bench_inputs_are_split_into_sizes(inputs, groups):
    assert bench_groups(inputs.split(), " ".join(groups).split()) == [g.split() for g in groups]
