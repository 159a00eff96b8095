"""The comparison, and the tolerances that it is given."""

import ml_dtypes
import numpy as np
import pytest

from max_evol.capture import data
from max_evol.capture.records import Array, Case, Group, Scalar
from max_evol.failure import FailureError
from max_evol.tools.verify import trivial_answers
from max_evol.tools.verify.compare import Reference, Tolerance, as_real
from max_evol.tools.verify.tolerance import expectations

BF16 = ml_dtypes.bfloat16
TIGHT = Tolerance(1e-6, 1e-6)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.fixture
def case(tmp_path):
    def make(want, precise=None, *, name="example", purpose="example", given=None, **more):
        arrays = {"out": want} | {f"out.{key}": value for key, value in more.items()}
        if precise is not None:
            arrays["out.precise"] = precise
        files = [str(tmp_path / f"{name}.{kind}") for kind in ("inputs", "reference")]
        data.save(files[0], {} if given is None else {"x": given})
        data.save(files[1], arrays)
        return Case(name, purpose, 0, (), {}, Array("out", want.shape, want.dtype.name), *files)

    return make


def problem(item, got):
    return item.reference.compare(got.astype(item.reference.want.dtype), item.tolerance).problem


@pytest.mark.parametrize(
    ("where", "phrase"),
    [
        (np.s_[:, :, -13:], "only the last 13 columns."),
        (np.s_[:, :2], "only the first 2 rows."),
        (np.s_[1, 5], "only axis-0 position 1 and row 5."),
        (np.s_[:, :, 1::2], "only columns 1 to 39 in steps of 2."),
        (np.s_[:, 8:16, -1], "only rows 8 to 15 and the last column."),
        (np.s_[...], "2,400 of 2,400 elements. At"),
    ],
)
def test_says_where_outputs_differ(where, phrase):
    want = normal(3, 20, 40)
    got = want.copy()
    got[where] *= 2
    found = Reference(want).compare(got, TIGHT).problem
    assert phrase in found
    assert "2 times the right ones" in found


@pytest.mark.parametrize(
    ("want", "got", "same"),
    [
        (np.nan, -np.nan, True),
        (0.0, -0.0, True),
        (np.inf, np.inf, True),
        (np.inf, -np.inf, False),
        (np.inf, 3e38, False),
        (np.nan, 0.0, False),
        (1.0, np.nan, False),
        (1.0, np.inf, False),
        (np.nan, np.inf, False),
    ],
)
def test_special_values(want, got, same):
    result = Reference(np.float32([want, 1])).compare(np.float32([got, 1]), Tolerance(0.5, 0.5))
    assert (not result.problem) == same


def test_integers_are_exact_even_where_a_float_cannot_tell(case):
    (item,) = expectations([case(np.array([2**62, 5]))])
    assert not problem(item, np.array([2**62, 5]))
    assert problem(item, np.array([2**62 + 1, 5]))


def test_only_integers_may_be_narrower():
    assert not Reference(np.int64([1, 2])).compare(np.int32([1, 2]), Tolerance()).problem
    assert Reference(np.int64([2**32 + 1])).compare(np.int32([1]), Tolerance()).problem
    assert "float32[1]" in Reference(np.float64([1])).compare(np.float32([1]), TIGHT).problem


def test_one_wrong_element_among_many_chunks():
    want = normal(1200, 1000).astype(np.float32)
    got = want.copy()
    got[1100, 7] += 0.01
    assert "only row 1100 and column 7" in Reference(want).compare(got, TIGHT).problem


def test_undefined_elements_do_not_count(case):
    want = np.float32([1, 2, 3])
    (item,) = expectations([case(want, want, defined=np.array([True, False, True]))])
    assert not problem(item, np.array([1, np.nan, 3]))
    assert problem(item, np.array([1, 2, np.nan]))


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_tolerance_follows_the_scale(case, scale):
    precise = normal(40, 64) * scale
    (item,) = expectations([case(precise.astype(np.float32), precise)])
    assert not problem(item, precise + 1e-6 * scale * normal(40, 64, seed=1))
    assert problem(item, precise + 1e-4 * scale * normal(40, 64, seed=1))


def test_the_tolerance_follows_the_sources_own_error(case):
    precise = normal(40, 64)
    (item,) = expectations([case((precise + 1e-4 * normal(40, 64, seed=1)).astype("f4"), precise)])
    assert not problem(item, precise + 1e-4 * normal(40, 64, seed=2))
    assert problem(item, precise + 4e-4 * normal(40, 64, seed=2))


def test_a_bias_below_the_last_bit_is_found(case):
    precise = normal(40, 320)
    (item,) = expectations([case(precise.astype(BF16), precise)])
    assert not problem(item, precise * (1 + 1e-5))
    assert "too large by" in problem(item, precise * (1 + 1 / 320))


def test_one_rounding_too_many_is_found(case):
    x, w = normal(40, 320), normal(320, seed=1)
    (item,) = expectations([case((x * w).astype(BF16), x * w)])
    assert "is off by" in problem(item, x.astype(BF16).astype(float) * w)


def test_rounding_on_purpose_does_not_widen_the_tolerance(case):
    precise = 3 * normal(40, 64)
    (item,) = expectations([case(np.rint(precise).astype("f4"), precise)])
    assert problem(item, precise)


def test_a_masks_fill_does_not_widen_the_tolerance(case):
    precise = np.where(np.tri(64, dtype=bool), normal(64, 64), np.float32(-1e30))
    (item,) = expectations([case(precise.astype(np.float32), precise)])
    assert problem(item, np.where(precise > -1e9, 0, precise))


def test_a_discontinuity_does_not_widen_the_tolerance(case):
    precise = normal(40, 64)
    want = precise.astype(np.float32)
    precise[3, 3] += 1
    (item,) = expectations([case(want, precise)])
    assert problem(item, want + 1e-3 * normal(40, 64, seed=1))


def test_benchmark_sizes_borrow_from_the_small_cases(case):
    precise = normal(40, 64)
    small = expectations([case((precise + 1e-4 * normal(40, 64, seed=1)).astype("f4"), precise)])
    want = (100 * normal(400, 64)).astype(np.float32)
    (item,) = expectations([case(want, name="bench", purpose="bench")], small)
    assert not problem(item, want + 0.014 * normal(400, 64, seed=2))
    assert problem(item, want + 0.1 * normal(400, 64, seed=2))


def test_returned_numbers_are_compared(case):
    plain = case(np.float32([1]), np.float64([1]))
    both = Group("tuple", (plain.outputs, Scalar(7), Scalar(None)))
    _, number = expectations([Case(**vars(plain) | {"outputs": both})])
    assert number.label == "output[1]"
    assert problem(number, np.array(8))


def test_trivial_answers_are_shown_to_fail(case):
    precise = normal(300)
    given = case(precise.astype("f4"), precise, given=normal(300, seed=1).astype("f4"))
    (note,) = trivial_answers.rule_out(expectations([given]))
    assert "rejected zeros, a constant, the unchanged input x" in note


def test_a_tolerance_that_lets_zeros_through_is_unchecked(case):
    noise = case(normal(300).astype("f4"), 1e-3 * normal(300, seed=1), purpose="magnitude")
    with pytest.raises(FailureError, match="would pass") as raised:
        trivial_answers.rule_out(expectations([noise]))
    assert raised.value.failure.kind == "unchecked"


def test_both_parts_of_a_complex_output_have_a_tolerance():
    want = np.array([1 + 2j, 3 - 4j], np.complex64)
    reference, tolerance = Reference(as_real(want)), Tolerance(relative=1e-6)
    assert not reference.compare(want * np.float32(1 + 2**-23), tolerance).problem
    assert "differs in 2 of 4" in reference.compare(want.conj(), tolerance).problem


def test_a_small_output_does_not_borrow_from_a_case_of_another_type(case):
    precise = normal(8)
    rough = case((precise + 0.02 * normal(8, seed=1)).astype(BF16), precise, name="rough")
    item, _ = expectations([case(precise.astype("f4"), precise), rough])
    assert problem(item, precise + 1e-3)
