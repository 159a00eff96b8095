"""Replies for the scripted tools of tests/graph/world.py, and a model that gives them by agent."""

import json
import re

from tests.graph.world import refuse


def plan(target="gpu-triton", **more):
    return json.dumps({"target": target, "approach": "One row a program."} | more)


def code(**values):
    return f"import jax\n\n\ndef forward(): ...\n\n\nA = {values!r}\n"


def port(**values):
    return f"Here it is.\n```python\n{code(**values)}```\n"


def edit(old, new, said="Mend it"):
    return f"{said}\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


def agent_of(request):
    return re.match(r"You are the (\w+)", request["messages"][0]["content"])[1]


def by_agent(**scripts):
    """Each agent's last reply repeats."""

    def answer(request):
        script = scripts[agent_of(request)]
        return script.pop(0) if len(script) > 1 else script[0]

    return answer


def asked(server, agent):
    """The last message of each of this agent's requests."""
    return [each["messages"][-1]["content"] for each in server.requests if agent_of(each) == agent]


def only_right_passes(values):
    if not values.get("right"):
        refuse("numerics", "mismatch", "3 elements differ, the first at [0, 7]", line=7)
