from tests.agents.conftest import quick, serve  # noqa: F401
