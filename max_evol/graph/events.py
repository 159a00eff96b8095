"""What a run says about itself while it goes on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Event:
    step: str
    kind: Literal["started", "passed", "failed", "note"]
    text: str
    seconds: float = 0.0
    run_id: str = ""


type Progress = Callable[[Event], None]
