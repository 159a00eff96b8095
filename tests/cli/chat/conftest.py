import os
import sys
from pathlib import Path

import pexpect
import pyte
import pytest

ROOT = Path(__file__).parents[3]


class Terminal:
    """A child on a pseudo-terminal, and an emulator that shows what a person would see."""

    def __init__(self, module, arguments, folder, env):
        env = os.environ | {"TERM": "xterm", "PYTHONPATH": str(ROOT)} | env
        command = ["-m", module, "chat", *arguments]
        self.screen = pyte.Screen(160, 600)
        self._stream = pyte.ByteStream(self.screen)
        self._mark = 0
        self.child = pexpect.spawn(
            sys.executable, command, cwd=folder, env=env, dimensions=(600, 160)
        )
        self.screen.write_process_input = self.child.send  # its answers to cursor queries

    @property
    def text(self):
        """What has appeared below the line that was last typed."""
        rows = range(self._mark, self.screen.cursor.y + 1)
        lines = (self.screen.buffer[y] for y in rows)
        return "\n".join("".join(line[x].data for x in range(160)).rstrip() for line in lines)

    def until(self, seen):
        while not seen(self.text):
            try:
                self._stream.feed(self.child.read_nonblocking(65536, 180))
            except (pexpect.EOF, pexpect.TIMEOUT):
                pytest.fail(f"it did not appear:\n{self.text}")
        return self.text

    def prompt(self, prompt=">"):
        return self.until(lambda text: text.rpartition("\n")[2] == prompt)

    def press(self, keys):
        self._mark = self.screen.cursor.y + 1
        self.child.send(keys)

    def say(self, line, then=">"):
        self.press(line + "\r")
        return self.prompt(then)

    def leave(self):
        self.press("\x04")
        self.until(lambda text: "--resume" in text)
        self.child.expect(pexpect.EOF)
        self.child.close()
        assert self.child.exitstatus == 0


@pytest.fixture
def chat(tmp_path):
    opened = []

    def start(*arguments, module="tests.cli.chat.scripted", folder=tmp_path, **env):
        opened.append(Terminal(module, arguments, folder, env))
        opened[-1].prompt()
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.child.close(force=True)
