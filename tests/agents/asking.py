from pathlib import Path

import pytest

from max_evol.agents.models.desk import Desk
from max_evol.agents.models.messages import Message
from max_evol.settings import load_settings
from max_evol.tools.failure import FailureError

HELLO = [Message("system", "Be brief."), Message("user", "Hello?")]


def desk(model="openai:m", told=None, **settings):
    return Desk(load_settings(model=model, **settings), Path("run"), told)


def refusal(asking, *versions, **more):
    with pytest.raises(FailureError) as caught:
        asking.require_usable("chat")
        asking.ask("chat", *(versions or [HELLO]), **more)
    return caught.value.failure
