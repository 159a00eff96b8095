"""The real notes and the installed libraries' real docstrings."""

import pytest

from max_evol.evals import suite
from max_evol.knowledge import notes
from max_evol.knowledge.library import Library

QUERIES = [case.model_dump() for case in suite.load("retrieval").cases]
ERRORS = [row for row in QUERIES if row["kind"] == "error"]


def misses(library):
    def found(row):
        hits = library.search(row["query"], k=5, target=row["target"])
        return any(hit.title in row["right"] for hit in hits)

    return [row for row in QUERIES if not found(row)]


def test_keywords_find_every_error_and_name(home):
    library = Library(home)
    assert [row for row in misses(library) if row in ERRORS] == []
    for name in ("pl.BlockSpec", "tl.dot", "plgpu.wgmma", "pltpu.roll", "triton.autotune"):
        assert library.search(name)[0].title == name
    kinds = {passage.kind for passage in library.passages().values()}
    assert kinds == {"note", "api", "example"}


def test_each_real_error_cites_its_note():
    cited = [getattr(notes.for_error(row["query"], row["target"]), "title", "") for row in ERRORS]
    assert cited == [row["right"][0] for row in ERRORS]
    assert notes.for_error("ZeroDivisionError: division by zero", "gpu") is None
    assert notes.for_error("Cannot do int indexing on TPU", "gpu") is None


def test_signatures_are_the_installed_ones(home):
    library = Library(home)
    assert "mask=None" in library.signature("plgpu.load", "gpu-triton")
    assert "mask=None" not in library.signature("plgpu.load", "gpu")
    assert "preferred_element_type" in library.signature("`jnp.dot()`")
    assert "is not in the installed" in library.signature("pl.load")
    assert "pltriton.load" in library.signature("pl.load")


@pytest.mark.slow
def test_the_right_passage_is_in_the_top_five_for_nine_in_ten(home, monkeypatch):
    monkeypatch.delenv("MAX_EVOL_EMBEDDER")
    library = Library(home)
    missed = misses(library)
    if library.keywords_only:
        pytest.skip(library.keywords_only)
    assert len(missed) <= len(QUERIES) / 10
