"""One body for the forms of a kernel computes what each form does."""

import pytest

from max_evol.library import linking, merging

PLAIN = """def kernel(x, *, n):
    a = x + 1
    b = a * 2
    c = b - n
    def step(i):
        d = i + c
        return d * 3
    return step(4)
"""
BIASED = PLAIN.replace("(x,", "(x, bias,").replace("    c =", "    b = b + bias\n    c =")
NEGATED = PLAIN.replace("        return", "        d = -d\n        return")


def run(text, *args):
    exec(text, scope := {"outer": 100})
    return scope["kernel"](*args, n=7)


def test_each_form_keeps_its_result_and_each_test_its_reason():
    forms = [(PLAIN, {"NEG": False}), (BIASED, {"NEG": False}), (NEGATED, {"NEG": True})]
    body, calls = merging.merged("body", forms)
    assert body.count("a = x + 1") == 1 and "if bias is not None:" in body and "if NEG:" in body
    arguments = [(5,), (5, 10), (5,)]
    got = [run(f"{body}\n{call}", *args) for call, args in zip(calls, arguments, strict=True)]
    assert got == [27, 57, -27]


@pytest.mark.parametrize(
    "forms",
    [
        [(PLAIN, {"NEG": True}), (NEGATED, {"NEG": True})],  # nothing tells them apart
        [(PLAIN, {"A": True}), ("def kernel(x, *, n):\n    return x\n", {"A": False})],
        # A variable of one form would hide what the other reads from outside.
        [(PLAIN.replace("+ 1", "+ outer"), {"A": 0}), (PLAIN.replace(" a ", " outer "), {"A": 1})],
        [(PLAIN, {"A": 0}), (NEGATED.replace("d = -d", "a = -d").replace("i + c", "i"), {"A": 1}),
         (PLAIN.replace("i + c", "i + a"), {"A": 2})],
    ],
)  # fmt: skip
def test_what_is_left_apart(forms):
    assert merging.merged("body", forms) is None


def test_a_form_whose_helper_differs_stays_in_its_port():
    def port(form, step):
        return f"def one():\n    return {step}\n\n\n{form.replace('+ 1', '+ one()')}"

    ports = {"a": port(PLAIN, 1), "b": port(NEGATED, 1), "c": port(NEGATED, 2)}
    kernels = {key: {"file.py:kernel": {"NEG": key != "a"}} for key in ports}
    linked, shared = linking.link(ports, kernels, "shared", "", [])
    assert ["kernel_body" in text for text in linked.values()] == [True, True, False]
    whole = (f"{shared}\n{text.replace('from shared', '# from')}" for text in linked.values())
    assert [run(text, 5) for text in whole] == [27, -27, -33]
