"""Shows a plan, and works out what an edit means for it."""

import re
from collections.abc import Iterator

from max_evol.cli.chat.conversation import PlanEdit, refusal
from max_evol.compiler.ir.static import Number
from max_evol.graph.user import Review, Revision


def lines(review: Review) -> Iterator[str]:
    plan, now = review.plan, values(review)
    yield f"Plan for {plan.target}"
    if plan.by_compiler:
        chosen = f", as {plan.author} chose them" if plan.author and review.knobs else ""
        yield f"  The compiler translates the source, with the values below{chosen}."
    else:
        yield "  A model writes the port." + f" {plan.approach}".rstrip()
    yield from (f"  {text}" for text in plan.notes)
    yield from (f"  risk: {text}" for text in plan.risks)
    yield from (f"  idea for a search: {text}" for text in plan.ideas)
    width = max((len(f"{name} = {value}") for name, value in now.items()), default=0)
    for knob in review.knobs:
        setting = f"{knob.name} = {now[knob.name]}"
        yield f"  {setting:{width}}   of {', '.join(map(str, knob.choices))}"


def values(review: Review) -> dict[str, Number]:
    """Return each knob's value in the plan."""
    planned = review.plan.starting_points[0].values if review.plan.schedules else {}
    return {knob.name: planned.get(knob.name, knob.default) for knob in review.knobs}


def revision(edit: PlanEdit, review: Review) -> Revision:
    """Work out an edit against the knobs of the plan under review."""
    now, advice = values(review), edit.advice
    allowed = {knob.name: knob.choices for knob in review.knobs}
    changes = {name: value for name, value in edit.base.items() if value in allowed.get(name, ())}
    spelt = {name.lower(): name for name in now}
    changes |= {spelt.get(name.lower(), name): value for name, value in edit.values.items()}
    if edit.tiles:
        word = "smaller" if edit.tiles < 0 else "larger"
        if stepped := _stepped(review, now | changes, edit.tiles):
            changes |= stepped
        elif review.plan.author and not review.knobs:
            advice = f"Use {word} tiles."  # a model writes this port, and has no knobs
        else:
            raise refusal(f"no tile of this plan has a {word} size that keeps the kernel's meaning")
    return Revision(edit.target, changes, advice)


def parse_values(text: str) -> dict[str, Number]:
    """Parse the NAME=VALUE pairs of /set."""
    text = re.sub(r"\s*=\s*", "=", text).replace(",", " ")
    found: dict[str, Number] = {}
    for word in text.split() or [""]:
        name, _, value = word.partition("=")
        if value.lower() in ("true", "false"):
            found[name] = value.lower() == "true"
        elif re.fullmatch(r"-?[0-9]{1,12}(\.[0-9]{1,12})?", value):
            found[name] = float(value) if "." in value else int(value)
        else:
            raise refusal("expected NAME=NUMBER or NAME=true, as in /set num_warps=8")
    return found


def _stepped(review: Review, now: dict[str, Number], direction: int) -> dict[str, Number]:
    found = {}
    for knob in review.knobs:
        beyond = [size for size in knob.choices if direction * (size - now[knob.name]) > 0]
        if knob.kind == "tile" and beyond:
            found[knob.name] = max(beyond) if direction < 0 else min(beyond)
    return found
