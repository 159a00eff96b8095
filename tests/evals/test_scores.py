import pytest

from max_evol.evals import baseline, scoring, statistics
from max_evol.evals.records import Trial


def trials(case, outcomes, origin="rules", **more):
    names = {"+": "passed", "-": "failed", "s": "skipped", "e": "error"}
    own = {"suite": "s", "case": case, "group": "", "variant": "v", "origin": origin, "seconds": 1}
    return [Trial(outcome=names[each], repeat=n, **own, **more) for n, each in enumerate(outcomes)]


def metrics(found):
    return scoring.score(found, fast=[0, 1])[0].metrics


def test_intervals_and_tests_match_published_values():
    found = statistics.share([True] * 81 + [False] * 182)  # Newcombe (1998)
    assert (found.low, found.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    tea = [([True, True, True, False], [True, False, False, False])]  # Fisher's
    assert statistics.chance_of_so_few(tea) == pytest.approx(17 / 70)
    assert statistics.chance_of_so_few([([True], [False])] * 5) == pytest.approx(1 / 32)
    assert statistics.mean([3.0]).low is None


def test_pass_at_k_leaves_out_what_was_not_scored():
    found = metrics(trials("a", "+---e") + trials("b", "----") + trials("c", "ssss"))
    assert (found["pass@1"].value, found["pass@1"].count) == (1 / 8, 8)
    assert (found["pass@3"].value, found["pass@4"].value) == (0.375, 0.5)


def test_a_wrong_port_is_not_fast_and_an_untimed_one_is_not_counted():
    timed = trials("a", "+", speedup=1.2) + trials("b", "+", speedup=0.7)
    found = metrics(timed + trials("c", "-", speedup=0) + trials("d", "+"))
    assert (found["fast_0"].value, found["fast_1"].value) == (2 / 3, 1 / 3)
    assert "fast_1" not in metrics(trials("d", "+"))


def test_a_cost_without_a_price_is_not_shown_as_free():
    assert "cost" not in metrics(trials("a", "+", amounts={"cost": 0}) + trials("b", "+"))


@pytest.mark.parametrize(
    ("before", "after", "origin", "worse"),
    [
        ("+", "-", "rules", True),
        ("-", "+", "rules", False),
        ("+", "-", "replayed", True),
        ("++++-", "+++--", "provider", False),
        ("+++++", "-----", "provider", True),
    ],
)
def test_a_regression_is_told_from_chance(before, after, origin, worse):
    found = baseline.compare(trials("a", before, origin), trials("a", after, origin))
    assert bool(found.regressions) == worse


def test_a_slower_port_is_a_regression_on_the_same_card_alone():
    before = trials("a", "+", speedup=1.0, device="H100")
    assert baseline.compare(before, trials("a", "+", speedup=0.8, device="H100")).regressions
    assert not baseline.compare(before, trials("a", "+", speedup=0.97, device="H100")).regressions
    assert not baseline.compare(before, trials("a", "+", speedup=0.8, device="A100")).regressions


def test_a_case_that_is_no_longer_scored_is_named():
    found = baseline.compare(trials("a", "+"), trials("a", "s"))
    assert (found.compared, found.not_compared) == (0, ["s, v: a"])
