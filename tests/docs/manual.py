"""The README and docs/, parsed as a Markdown viewer would parse them."""

import functools
import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@functools.cache
def blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline(page, *kinds):
    return [each for block in blocks(page) for each in block.children or () if each.type in kinds]


def spans(page):
    return [each.content for each in inline(page, "code_inline")]


def fences(page, *languages):
    fenced = (block for block in blocks(page) if block.type == "fence")
    return [block.content for block in fenced if block.info in languages]


def shell_lines(page):
    """Without the remark that may follow a command, after a `#` or a gap."""
    text = re.sub(r"\s*\\\n\s*", " ", "".join(fences(page, "", "sh")))
    return [re.split(r"\s{2,}|\s#", line)[0] for line in text.splitlines()]


def commands(page, start):
    """The words after `start`, of each command in a fence or in running text."""
    lines = dict.fromkeys([*shell_lines(page), *spans(page)])
    return [shlex.split(line.removeprefix(start)) for line in lines if line.startswith(start)]


def snippets(language):
    return [
        pytest.param(text, id=f"{page.name}-{number}")
        for page in PAGES
        for number, text in enumerate(fences(page, language), start=1)
    ]
