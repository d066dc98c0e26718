"""Which run another is compared with."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from workbench.results.parity import differ_in_dtype_alone
from workbench.results.rounds import Round, shared_by
from workbench.results.run import RunRecord
from workbench.results.timing import Timing


class Baselines:
    """A run's baseline is the first finished run with the same mathematics. The user's choice counts as the first."""

    def __init__(
        self,
        finished: Sequence[RunRecord],
        chosen: RunRecord | None,
        rounds: Sequence[Round],
        timing: Callable[[RunRecord], Timing | None],
    ) -> None:
        self._in_order = sorted(finished, key=lambda run: run != chosen)
        self._chosen = chosen
        self._rounds = rounds
        self._timing = timing

    def of(self, run: RunRecord) -> RunRecord:
        if run.basis == "imported":  # only times are compared, so its mathematics does not matter
            return next(filter(self._timing, self._candidates(run))) if self._timing(run) else run
        # With a run of another kind, only the times can be compared.
        baseline = self.first_of_its_kind(run)
        if baseline in (None, run):
            baseline = self._in_another_type(run) or baseline
        baseline = baseline or next(self._candidates(run), run)
        if baseline == self._chosen:
            return baseline
        # If it was run afresh, only a repeat of it may share rounds with `run`.
        repeats = (other for other in self._candidates(run) if other.key == baseline.key)
        beside = (other for other in itertools.chain([baseline], repeats) if shared_by([other, run], self._rounds))
        return next(beside, baseline)

    def first_of_its_kind(self, run: RunRecord) -> RunRecord | None:
        """The first candidate with the same mathematics, if there are at least two."""
        alike = (other for other in self._candidates(run) if other.mathematics == run.mathematics)
        first = next(alike, None)
        return first if next(alike, None) else None

    def _candidates(self, run: RunRecord) -> Iterator[RunRecord]:
        """Best first. Forecasts go with forecasts, imports with imports, and our own with our own."""
        bases = ("measured", "emulated") if run.was_run_here else (run.basis,)
        return (other for other in self._in_order if other.basis in bases)

    def _in_another_type(self, run: RunRecord) -> RunRecord | None:
        """An earlier real run with the same mathematics but for dtype, so that the two types are compared once."""
        if not run.was_run_here:
            return None
        earlier = itertools.takewhile(lambda other: other != run, self._candidates(run))
        return next((other for other in earlier if differ_in_dtype_alone(other, run)), None)
