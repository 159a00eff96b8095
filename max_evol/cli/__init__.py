"""The `max-evol` command: thin, over the same API that Python users call."""

from max_evol.cli import evals, extras
from max_evol.cli.commands import app

extras.register(app)
evals.register(app)


def main() -> None:
    app(prog_name="max-evol")
