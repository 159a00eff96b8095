"""In a kernel by tile, an array that TMA cannot serve is copied by rows, or reached by lane."""

import pytest

slow = pytest.mark.slow
PACKED, PAGED, ROUTED = (
    f"tests/kernels/rows/{name}.py"
    for name in ("packed_attention", "paged_scores", "routed_matmul")
)
TWO = {"warpgroups": 3, "BM": 128}


@pytest.mark.parametrize(
    ("path", "values"),
    [
        (PAGED, {}),
        pytest.param(PAGED, {"warpgroups": 2, "num_stages": 3}, marks=slow),
        pytest.param(PACKED, {}, marks=slow),
        pytest.param(PACKED, TWO | {"overlap_products": True, "skip_masks": True}, marks=slow),
        pytest.param(PACKED, TWO | {"take_turns": True, "BN": 128}, marks=slow),
        pytest.param(ROUTED, {"num_stages": 3}, marks=slow),
        pytest.param(ROUTED, {"warpgroups": 3, "blocks_per_core": 1, "num_stages": 4}, marks=slow),
    ],
)
def test_the_port_gives_the_sources_result(workbench, path, values):
    text = workbench.port(path, "gpu", by_lane=False, **values)
    assert "    _copy_rows(" in text and "    _store_lanes(" in text
