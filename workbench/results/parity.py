"""Does a run train the same model as its baseline? Judged step by step, and parameter by parameter."""

import dataclasses
import math
from typing import Literal, NamedTuple

import numpy as np

from workbench.config import identity
from workbench.protocol import Departures
from workbench.results import distances, ties
from workbench.results.distances import Distance, Yardstick
from workbench.results.run import RunRecord

TOLERANCES = {"gradient 1": 1e-4, "update": 5e-2, "gradient 2": 5e-3}
"""Relative L2 error, in float32; see docs/method.md for the noise that they were chosen from. Adam's
first update is nearly the sign of each gradient, so rounding can turn the tiny ones right round, and
the second gradient inherits that."""

LEAST_TOLERANCES = {"loss": 1e-3, "gradient norm": 1e-3, "first moment": 1e-2, "second moment": 1e-2, "weights": 5e-2}
"""Of what is compared through the whole run. They widen as rounding grows."""

BFLOAT16_TOLERANCES = {
    "gradient 1": 5e-2, "update": 0.3, "gradient 2": 0.3,
    "loss": 5e-2, "gradient norm": 2e-2, "first moment": 0.3, "second moment": 0.2, "weights": 0.6,
}  # fmt: skip
"""Set at twice the worst of right configurations on a CPU, where no token flipped."""

FLOAT8_TOLERANCES = BFLOAT16_TOLERANCES | {"gradient 1": 0.1, "update": 0.45, "weights": 0.7}
"""For float8 dispatch, those of the first update are wider for the same reason."""

GROWTH = 30
"""Rounding builds up by degrees, and a fault sets in at once. So an error may be this many times the largest before."""

UNDECIDABLE = 1e-2
"""Once rounding has grown past this, the tolerances are too wide to show that later steps agree."""

FORMULA_TOLERANCE = 1e-4
"""Of an update against AdamW's formula, which is always computed in float32."""


@dataclasses.dataclass(frozen=True)
class Parity:
    verdict: Literal["same", "differs", "not comparable", "not checked"]
    error: float | None = None  # of the first gradient; or of the first quantity that differs
    reason: str = ""
    parameter: str | None = None  # the worst
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # the worst for each quantity
    agrees_to: int | None = None  # the last step up to which the runs are shown to agree
    parts_at: int | None = None  # the first step at which they are shown to differ
    undecidable: bool = False  # they are the same up to `agrees_to`, and rounding hides what happens after it

    @property
    def is_across_types(self) -> bool:
        """The runs differ in number types alone. `error` is then the distance between their first gradients."""
        return self.verdict == "not comparable" and self.error is not None

    def __str__(self) -> str:
        extent = f" up to step {self.agrees_to}" if self.undecidable else ""
        error = f" ({self.error:.0e})" if self.error else ""
        return f"{self.verdict}{extent}{error}"


NOT_CHECKED = Parity("not checked", reason="an imported run has no gradients")


class Fault(NamedTuple):
    step: int
    error: float
    reason: str
    parameter: str | None = None


def compare(baseline: RunRecord, run: RunRecord, yardstick: Yardstick | None = None) -> Parity:
    """The verdict on `run`, from what both runs recorded. Many runs are judged faster with their baseline's `yardstick`."""
    if "imported" in (baseline.basis, run.basis):
        return NOT_CHECKED
    if differ_in_dtype_alone(baseline, run) and _have_gradients(baseline, run):
        return _across_types(yardstick or Yardstick(baseline), run)
    if run.mathematics != baseline.mathematics:
        names = identity.differences(run.mathematics, baseline.mathematics)
        settings = [name for name in names if run.config.get(name) != baseline.config.get(name)]
        return Parity("not comparable", reason=f"the mathematics differs in {', '.join(settings or names)}")
    return compare_records(baseline, run, yardstick)


def differ_in_dtype_alone(baseline: RunRecord, run: RunRecord) -> bool:
    differences = identity.differences(run.mathematics, baseline.mathematics)
    return bool(differences) and {"dtype", "dispatch_dtype"}.issuperset(differences)


def number_types(run: RunRecord, other: RunRecord) -> str:
    """What a run computes in, as far as that sets it apart from the other: "float32", "float8 dispatch" or both."""
    dispatch = run.config.get("dispatch_dtype")
    if run.config["dtype"] == other.config["dtype"]:
        return f"{dispatch or 'exact'} dispatch"
    return f"{run.config['dtype']} with {dispatch} dispatch" if dispatch else str(run.config["dtype"])


def _have_gradients(*runs: RunRecord) -> bool:
    return all("gradient 1" in run.arrays for run in runs)


def _across_types(yardstick: Yardstick, run: RunRecord) -> Parity:
    """No tolerance says how much rounding a model can bear, so this gives a number and no verdict."""
    baseline = yardstick.baseline
    first = yardstick.of_fingerprint(run, "gradient 1", "gradient 1")
    reason = (
        f"the mathematics differs in {' and '.join(identity.differences(run.mathematics, baseline.mathematics))}: the "
        f"first gradient is {first.overall:.1e} from {number_types(baseline, run)}'s over all weights, and at "
        f"worst {first.error:.1e}, in {first.parameter}"
    )
    return Parity("not comparable", first.overall, reason, first.parameter, {"gradient 1": first.error})


def compare_records(baseline: RunRecord, run: RunRecord, yardstick: Yardstick | None = None) -> Parity:
    """Likewise, whatever their settings say."""
    if not _have_gradients(baseline, run):
        has_forecast = "modelled" in (run.basis, baseline.basis)
        reason = "a forecast has no gradients" if has_forecast else "no step updated the weights"
        return Parity("not comparable", reason=reason)
    if run.parameters != baseline.parameters:
        unmatched = min(set(run.parameters) ^ set(baseline.parameters))
        return Parity("differs", reason=f"only one of the runs trains {unmatched}", parameter=unmatched)

    steps = dict(distances.by_step(yardstick or Yardstick(baseline), run))
    measured = [distance for of_step in steps.values() for distance in of_step]
    errors: dict[str, float] = {}
    for distance in measured:
        errors[distance.quantity] = max(distance.error, errors.get(distance.quantity, 0.0))
    is_exact = run.config["dtype"] == "float32" and not run.config.get("dispatch_dtype")
    walk = _Walk(baseline, run) if is_exact else _NarrowWalk(baseline, run)
    for step, of_step in steps.items():
        walk.take(step, of_step)

    if faults := [fault for fault in (walk.fault, _optimizer_fault(baseline, run)) if fault]:
        fault = min(faults, key=lambda fault: fault.step)
        agrees_to = max((step for step in steps if step < fault.step and step <= (walk.agrees_to or 0)), default=None)
        return Parity("differs", fault.error, fault.reason, fault.parameter, errors, agrees_to, fault.step)
    reason = f"{', '.join(errors)} are within tolerance up to step {walk.agrees_to}"
    if walk.obstacle:
        reason += f"; later steps cannot be judged, since {walk.obstacle}"
    first = next(distance for distance in measured if distance.quantity == "gradient 1")
    error, parameter = first.error, first.parameter
    if error > walk.tolerances["gradient 1"]:
        error, parameter = first.experts_pooled, None
        reason += "; so the first gradient is judged with all experts as one parameter"
    return Parity("same", error, reason, parameter, errors, walk.agrees_to, None, bool(walk.obstacle))


class _Walk:
    """Goes through two runs' steps in order, up to the first fault. Past an obstacle it still looks for one."""

    tolerances = TOLERANCES | LEAST_TOLERANCES

    def __init__(self, baseline: RunRecord, run: RunRecord) -> None:
        self.baseline = baseline
        self.run = run
        self.agrees_to: int | None = None
        self.obstacle = ""  # why the steps after that cannot be shown to agree
        self.fault: Fault | None = None
        self._rounding = 0.0  # the largest overall error of the steps so far
        self._state_agrees_to: int | None = None
        self._flips = 0  # so far
        self._may_have_flipped = False  # in a step whose ties are not recorded
        self._has_drifted = False  # earlier flips have grown, so that the record of ties no longer shows them all

    def take(self, step: int, of_step: list[Distance]) -> None:
        if self.fault:
            return
        if self._rounding > UNDECIDABLE:
            self.obstacle = self.obstacle or f"rounding has grown to {self._rounding:.0e} by step {self.agrees_to}"
        if self._may_have_flipped or (self._flips and not ties.routers_agree(self.baseline, self.run, step)):
            self._has_drifted = True
        self._flips += ties.flipped_tokens(self.baseline, self.run, step)
        self._may_have_flipped |= not all(ties.are_recorded(one, step) for one in (self.baseline, self.run))
        for distance in of_step:
            if distance.error <= self._tolerance(distance.quantity):
                continue
            if distance.quantity in distances.STATE and not self.obstacle:
                self.agrees_to = self._state_agrees_to  # it may have gone astray in any step since
            if not self._is_excused(step, distance):
                self.fault = self._fault(step, distance)
                return
            self.obstacle = self.obstacle or f"by step {step} {self._flipped}"
        if not self.obstacle:
            self.agrees_to = step
            if any(distance.quantity in distances.STATE for distance in of_step):
                self._state_agrees_to = step

        # The weights are left out: Adam makes much of rounding in them, and the model hardly feels it.
        felt = [distance.overall for distance in of_step if distance.quantity not in ("update", "weights")]
        self._rounding = max([self._rounding, *felt])

    def _tolerance(self, quantity: str) -> float:
        if quantity == "weights" and self.obstacle:  # an expert that gained a token takes a whole step
            return math.inf
        if quantity in distances.STATE and self._rounding > UNDECIDABLE:  # single parameters go their own ways
            return math.inf
        least = self.tolerances[quantity]
        return least if quantity in TOLERANCES else max(least, GROWTH * self._rounding)

    def _is_excused(self, step: int, distance: Distance) -> bool:
        """Of an error that is over its tolerance."""
        return self._flips_explain(distance) and step > distances.first_update(self.baseline)

    def _flips_explain(self, distance: Distance) -> bool:
        if self._has_drifted and distance.quantity in distances.STATE:  # flips that feed on each other have no bound
            return True
        flips = max(self._flips, int(self._may_have_flipped))
        return distance.experts_pooled <= ties.largest_effect(self.baseline, flips)

    @property
    def _flipped(self) -> str:
        if self._flips:
            return f"near-tied routing flipped for {self._flips} token(s)"
        return "near-tied routing may have flipped, which the record cannot show"

    def _fault(self, step: int, distance: Distance) -> Fault:
        what = f"{distance.quantity} of {distance.parameter}" if distance.parameter else f"the {distance.quantity}"
        when = "after" if distance.quantity in distances.STATE else "at"
        reason = f"{what} is off by {distance.error:.1e} {when} step {step}"
        reason += f", over the tolerance of {self._tolerance(distance.quantity):.2g}"
        if self._flips_explain(distance):  # but in the first update, so that none is shown to agree
            reason += f"; {self._flipped}, and rounding alone can do that: try another seed"
        elif self._turned_signs_may_explain(distance):
            reason += "; rounding in the first update can do that, though rarely: try another seed"
        return Fault(step, distance.error, reason, distance.parameter)

    def _turned_signs_may_explain(self, distance: Distance) -> bool:
        """One weight whose first update went the other way can put a small tensor's next gradient a little over."""
        if distance.quantity != "gradient 2" or distance.overall > self.tolerances["gradient 2"]:
            return False
        is_same_update = np.array_equal(self.run.arrays.get("update", []), self.baseline.arrays.get("update", []))
        return not is_same_update and distance.error <= self.tolerances["update"]


class _NarrowWalk(_Walk):
    """In bfloat16 or float8, some token flips in most steps of a model with experts, the first included."""

    def __init__(self, baseline: RunRecord, run: RunRecord) -> None:
        super().__init__(baseline, run)
        self.tolerances = FLOAT8_TOLERANCES if run.config.get("dispatch_dtype") == "float8" else BFLOAT16_TOLERANCES
        self._is_exact = False  # from the first update until now

    def take(self, step: int, of_step: list[Distance]) -> None:
        super().take(step, of_step)
        is_first_update = step == distances.first_update(self.baseline)
        self._is_exact = (is_first_update or self._is_exact) and all(distance.is_exact for distance in of_step)
        if is_first_update and not self.fault:
            self.agrees_to = step

    def _tolerance(self, quantity: str) -> float:
        # These then come from equal weights, as the first gradient does.
        if self._is_exact and quantity in ("gradient 2", "first moment"):
            return self.tolerances["gradient 1"]
        return super()._tolerance(quantity)

    def _is_excused(self, step: int, distance: Distance) -> bool:
        if distance.quantity == "gradient 1":
            return self._flips_explain(distance)
        # From then on, Adam gives a whole step to an expert that has gained a token, and so more flip, some unseen.
        has_parted = self._flips or self._may_have_flipped or self._rounding
        may_flip = bool(self.run.architecture.get("experts") and has_parted)
        return may_flip and distance.overall <= self._tolerance(distance.quantity)


def departure(run: RunRecord) -> Fault | None:
    """The first update that is not what AdamW's formula gives."""
    for step, *errors in run.arrays.get("departures", np.empty((0, 0))).tolist():
        worst = int(np.argmax(errors))  # which takes NaN for the largest
        if not errors[worst] <= FORMULA_TOLERANCE:
            what = Departures._fields[worst].replace("_", " ")
            reason = f"update at step {step:.0f} is not AdamW's: it leaves the {what} off by {errors[worst]:.1e}"
            return Fault(int(step), errors[worst], f"{reason}, over the tolerance of {FORMULA_TOLERANCE:g}")
    return None


def _optimizer_fault(baseline: RunRecord, run: RunRecord) -> Fault | None:
    """None if both runs follow the formula, or both leave it: another optimizer in both is for the steps to judge."""
    unaudited = [one for one in (baseline, run) if "departures" not in one.arrays]
    if any(isinstance(one.config.get("use_fused_adamw"), str) for one in unaudited):  # registered: it may do anything
        return None
    theirs = departure(baseline)
    ours = departure(run)
    if ours and not theirs:
        return ours._replace(reason=f"the {ours.reason}")
    if theirs and not ours:
        return theirs._replace(reason=f"the baseline's {theirs.reason}")
    return None
