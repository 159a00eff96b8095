"""What the user asked of a run, as request.json holds it, so that the run can be resumed."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from max_evol.capture.records import Source
from max_evol.graph.experiment import Experiment
from max_evol.settings import Agent, Effort, Settings, TargetChoice, TranslatorChoice
from max_evol.tools.report.result import Command

# Of the run's whole folder: the request, the checkpoints and the files that they point to.
FORMAT_VERSION = 1


class RunRequest(BaseModel):
    """A command with its settings resolved."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    command: Command
    named: str  # SOURCE, as the user wrote it
    source: Source
    source_sha256: str | None  # None for an installed module
    candidate: Path | None  # the user's own module, of which the folder holds a copy
    directory: Path  # where the command was given
    target: TargetChoice
    effort: Effort
    budget: float | None
    seed: int
    out: Path | None
    force: bool
    lanes: int | None  # the workers of a search, and the most that share a check
    keep_data: bool
    narrow: bool = False
    chip: str | None = None
    executor: str = "local"
    source_executor: str | None = None
    # Names only. Addresses, keys and prices are read afresh, so that mending one helps a resume.
    models: dict[Agent, tuple[str, ...]] = {}
    translator: TranslatorChoice = "auto"
    token_budget: int | None = None
    cost_budget: float | None = None
    record: Path | None = None
    experiment: Experiment = Experiment()

    def apply_to(self, settings: Settings) -> Settings:
        """Return the present settings, with this run's own models and budgets."""
        own = self.model_dump(include={"models", "token_budget", "cost_budget", "record"})
        return settings.model_copy(update=own | {"model": ()})
