import pytest

from max_evol.agents import replies
from max_evol.agents.replies import UnusableError
from tests.agents.scripted import edit

CODE = "import jax\n\n\ndef forward(x):\n    y = x\n    y = x\n    return y\n"


@pytest.mark.parametrize(
    "reply",
    [
        CODE,
        f"```\n{CODE}```",
        f"Sure!\r\n~~~Python\r\n{CODE}~~~\r\nDone.".replace("x\n", "x\r\n"),
        f"Use\n```python\npl.ds(0, 8)\n```\n```py title=a\n{CODE}```\n```sh\npytest\n```",
        f"<think>\n```python\n{CODE * 3}```\n</think>\n```python\n{CODE}```",
        f"```python\n{CODE.replace('y', 'z')}```\nNo, rather:\n```python\n{CODE}```",
        f"```python\n{CODE}```\nCall it:\n```python\nimport a\ndef b(): ...\n```",
        "1. The port:\n   ```python\n" + "".join(f"   {s}\n" for s in CODE.splitlines()) + "   ```",
    ],
)
def test_the_module_is_found(reply):
    assert replies.module(reply) == CODE


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        ("I cannot help with that.", "no whole module"),
        ("```python\ndef forward(x):\n    return x\n```", "no whole module"),
        (f"```python\n{CODE}", "never closed"),
        (edit("    y = x", "    y = 1"), "matches 2 places"),
        (edit("return y", "return 1"), "(?s)nearest text is.*    return y"),
        (edit("", "x"), "nothing under SEARCH"),
        (
            edit("    return y", "    return 1") + edit("zzz", "z"),
            "(?s)No edit was applied.*Edit 2",
        ),
        (edit("    return y", "    return 1") + "<<<<<<< SEARCH\nimport jax\n", "malformed"),
    ],
)
def test_what_cannot_be_used_is_explained(reply, told):
    with pytest.raises(UnusableError, match=told):
        replies.module(reply, CODE)


def test_edits_apply_in_order_inside_a_fence_or_out():
    first, second = edit("    return y  ", "    return 1"), edit("    return 1", "    return 2", "")
    reply = f"{first}```python{second}```"
    assert replies.module(reply, CODE) == CODE.replace("return y", "return 2")
    assert replies.summary(reply) == "Mend it"


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        ('A {set} of\n```json\n{"a": {"b": 1}}\n```', {"a": {"b": 1}}),
        ('<think>{"a": 0}</think>{"a": "two\nlines"}', {"a": "two\nlines"}),
        ('{"a": [1, 2', None),
    ],
)
def test_json_among_prose(reply, found):
    assert replies.json_object(reply) == found


def test_tools_are_called_by_lines_and_not_by_code():
    reply = (
        "**DOCS:** masks\n- `SIGNATURE: pl.ds`\nCHECK\nCHECK the mask\n```\ndef f():\nDOCS: no\n```"
    )
    assert replies.tool_calls(reply) == [("DOCS", "masks"), ("SIGNATURE", "pl.ds"), ("CHECK", "")]
