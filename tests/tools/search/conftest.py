import pytest

from max_evol.tools.search.db import KernelDB


@pytest.fixture
def db():
    with KernelDB(":memory:") as opened:
        yield opened
