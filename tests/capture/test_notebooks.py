"""Notebooks as sources."""

import json

import pytest

from max_evol.capture.spec import read_source
from tests.capture.forms import REPORTED, X


def test_a_notebook(port):
    assert (port(REPORTED / "notebook_cube.ipynb").cube(X) == X**3).all()


def notebook(path, *cells):
    listed = [{"cell_type": "code", "source": cell} for cell in cells]
    path.write_text(json.dumps({"cells": [{"cell_type": "markdown", "source": "#"}, *listed]}))
    return path


def test_ipythons_syntax_is_left_out(tmp_path):
    cells = [
        "!pip install 'triton \\\n  torch\n%matplotlib inline\nlen?",
        "%%bash\nexit 1",
        "%%time\na = (7\n% 4)\ntext = '''\n!kept'''",
        "if a:\n    files = !ls\n    %time b = a + 1\n%timeit -n 3 c = 5",
    ]
    exec(read_source(notebook(tmp_path / "N.IPYNB", *cells)), scope := {})
    assert [scope[name] for name in ("a", "b", "c", "text")] == [3, 4, 5, "\n!kept"]


@pytest.mark.parametrize("cell", ["a = 1\n1 / 0", "a = 1\ndef f(:"])
def test_a_notebooks_error_names_its_cell(refused, tmp_path, cell):
    assert refused(notebook(tmp_path / "n.ipynb", "b = 2", cell)).message.endswith("3, line 2)")


def test_a_broken_notebook(refused, tmp_path):
    (path := tmp_path / "n.ipynb").write_text("<html>")
    assert "save it again from Jupyter" in refused(path).message
