"""Which of the user's comments belong to which lines."""

from max_evol.compiler.frontend.comments import comments_in

SOURCE = """def kernel(x_ptr,  # the input
           FLAG):
    # Two lines
    # of words.
    a = 1
    b = 2  # beside
    # a = tl.load(x_ptr)

    c = 3  # noqa
    # Only with the flag.
    if FLAG:
        c = 4
    else:
        c = 5
"""


def test_a_comment_is_about_its_paragraph_and_not_about_an_else():
    found = [(each.first, each.last, each.lines) for each in comments_in(SOURCE, 100)]
    assert found == [
        (105, 106, ("# Two lines", "# of words.")),
        (106, 106, ("# beside",)),
        (111, 112, ("# Only with the flag.",)),
    ]
