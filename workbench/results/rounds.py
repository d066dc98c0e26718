"""Rounds of timing, in which runs share the machine's drift."""

from collections.abc import Iterable, Sequence

import pydantic

from workbench.results.run import RunRecord
from workbench.results.statistics import Speedup, mean_ratio
from workbench.results.timing import Timing


class Round(pydantic.BaseModel):
    """Some runs, each built afresh and timed on its first batches."""

    id: str = pydantic.Field(pattern=r"^[\w-]+$")
    timings: dict[str, Timing]  # by run id, in the order in which they were built
    resident: bool = False  # they were in memory together and took each step in turn, and not one after another
    sequential: bool = False  # timing went on until there were verdicts, and not for a fixed number of rounds
    at_limit: bool = False  # it was the last, because the time for that had run out
    seconds: float | None = None  # that it took, with building and warming up

    def seconds_by_run(self) -> dict[str, float]:
        """Each run's share of the round, by its id. The first release stored only the timed steps."""
        timed = {run_id: sum(timing.seconds) for run_id, timing in self.timings.items()}
        if self.seconds is None:
            return timed
        total = sum(timed.values())
        return {run_id: self.seconds * own / total for run_id, own in timed.items()}


def shared_by(runs: Sequence[RunRecord], rounds: Iterable[Round]) -> list[Round]:
    """The rounds that timed all of these runs."""
    return [entry for entry in rounds if all(run.id in entry.timings for run in runs)]


def ratio_over(rounds: Sequence[Round], samples: Sequence[float]) -> Speedup:
    """From a log ratio for each of these rounds, with the interval that the way they ended allows."""
    limits = [count for count, entry in enumerate(rounds, start=1) if entry.at_limit]
    return mean_ratio(samples, sequential=any(entry.sequential for entry in rounds), limits=limits)
