"""The two processes of a run. It imports little, so that they can start before anything else."""

from pathlib import Path
from typing import Self

from max_evol.tools.executors.worker import Worker


class Workers:
    def __init__(self, work: Path) -> None:
        self.source = Worker("source", work / "source")
        self.candidate = Worker("candidate", work / "candidate")

    def start(self) -> Self:
        try:
            self.source.start()
            self.candidate.start()
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        self.source.close()
        self.candidate.close()
