"""The real command line parser, with nothing behind it."""

import typer

from max_evol.cli import app


def _below(command, words=()):
    for name, child in getattr(command, "commands", {}).items():
        yield (*words, name), child
        yield from _below(child, (*words, name))


_ROOT = typer.main.get_command(app)  # a copy, so the real commands keep their callbacks
COMMANDS = dict(_below(_ROOT))


def parse(words):
    """The values that a command would be called with."""
    given = {}
    if tuple(words) in COMMANDS:  # a command that is only named
        return given
    for command in COMMANDS.values():
        command.callback = lambda **values: given.update(values)
    assert not _ROOT.main(list(words), "max-evol", standalone_mode=False)
    return given
