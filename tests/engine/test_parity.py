"""Faults are planted as a user would, by registering code, and parity must catch each."""

import math

import numpy as np
import paddle
import pytest

import workbench as wb
from support import finished
from workbench.parallel import dispatch
from workbench.results import distances, parity, ties
from workbench_kernels import adamw, attention, linear


def verdict(fault, **settings):
    return wb.Study([finished(**settings), finished(**settings | fault)]).comparisons[1].parity


def doubled_experts(x, weight, bias=None, counts=None):
    return linear.fused(x, weight if counts is None else 2 * weight - weight.detach(), bias, counts)


def deaf_router(x, experts, weights, exchange):
    return dispatch.alltoallv(x, experts, weights.detach(), exchange)


def unmasked(q, k, v, segments, scale):
    return attention.fused(q, k, v, attention.Segments([[0, segments.tokens, 0, 0]]), scale)


def late_correction(slots, step, *rest):
    return adamw.fused(slots, step + 1, *rest)


both_types = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@pytest.mark.slow
def test_doubled_expert_gradients():
    wb.register("kernel", doubled_experts, replaces="use_fused_linear")
    found = verdict({"use_fused_linear": "doubled_experts"}, ranks=2)
    assert (found.verdict, found.error) == ("differs", pytest.approx(1))
    assert ".experts." in found.parameter and found.parameter in found.reason


@pytest.mark.slow
@pytest.mark.parametrize("factor", [2, 1.3])
def test_expert_gradients_that_are_too_large_are_no_flips_in_bfloat16(factor):
    def too_large(x, weight, bias=None, counts=None):
        return linear.plain(
            x, weight if counts is None else factor * weight - (factor - 1) * weight.detach(), bias, counts
        )

    wb.register("kernel", too_large, replaces="use_fused_linear")
    found = verdict({"use_fused_linear": "too_large"}, ranks=2, dtype="bfloat16")
    assert (found.verdict, found.parts_at) == ("differs", 1) and ".experts." in found.parameter
    right = verdict({"use_fused_linear": False, "dispatch": "allgather"}, ranks=2, dtype="bfloat16")
    assert right.verdict == "same" and right.agrees_to >= 1 and right.error < ties.LARGEST_EFFECT


@pytest.mark.slow
@both_types
def test_a_router_with_no_gradient(dtype):
    wb.register("dispatcher", deaf_router)
    found = verdict({"dispatch": "deaf_router"}, ranks=2, dtype=dtype)
    assert found.verdict == "differs" and found.parameter.endswith("mlp.gate.weight")


@both_types
def test_a_dropped_mask(dtype):
    wb.register("kernel", unmasked, replaces="use_flash_attention")
    assert verdict({"use_flash_attention": "unmasked"}, dtype=dtype).verdict == "differs"


@both_types
def test_a_wrong_bias_correction(dtype):
    wb.register("kernel", late_correction, replaces="use_fused_adamw")
    found = verdict({"use_fused_adamw": "late_correction"}, warmup_steps=1, dtype=dtype)
    assert found.verdict == "differs" and found.reason.startswith("update" if dtype == "float32" else "the update")
    assert found.errors["gradient 1"] == 0


@both_types
def test_an_unreduced_lora_gradient(dtype):
    def unreduced(x, weight, bias=None, counts=None):
        """Rank 1's share never reaches the adapters."""
        import os

        lost = os.environ.get("PMI_RANK") == "1" and not weight.stop_gradient
        return linear.fused(x, weight.detach() if lost else weight, bias, counts)

    wb.register("kernel", unreduced, replaces="use_fused_linear")
    found = verdict({"use_fused_linear": "unreduced"}, lora=True, ranks=2, dtype=dtype)
    assert found.verdict == "differs" and "lora_B" in found.parameter


def test_flipped_routing_is_named():
    def nudged(x, weight, bias=None, counts=None):
        y = linear.fused(x, weight, bias, counts)
        return y + paddle.linspace(0, 5e-4, 24) if y.shape[1] == 24 else y

    wb.register("kernel", nudged, replaces="use_fused_linear")
    found = verdict({"use_fused_linear": "nudged"}, pairs_per_step=16)
    assert found.verdict == "differs" and "near-tied routing flipped" in found.reason


def forgets_its_moments(slots, *rest):
    copies = [s._replace(first_moment=s.first_moment * 1, second_moment=s.second_moment * 1) for s in slots]
    return adamw.fused(copies, *rest)


def stays_at_step_1(slots, step, *rest):
    return adamw.fused(slots, 1, *rest)


def drops_the_decay(slots, *rest):
    return adamw.fused([slot._replace(decay=0.0) for slot in slots], *rest)


def never_clips(slots, step, rate, max_norm, total):
    return adamw.fused(slots, step, rate, 0.0, total)


def skips_the_last_update(slots, step, rate, *rest):
    return adamw.fused(slots, step, 0.0 if step == 6 else rate, *rest)


def keeps_its_gradients(slots, *rest):
    return adamw.fused([slot._replace(gradient=slot.gradient * 1) for slot in slots], *rest)


def resets_at_step_4(slots, step, *rest):
    for slot in slots if step == 4 else ():
        slot.second_moment.zero_()
    return adamw.fused(slots, step, *rest)


def by_hand(beta1=0.9, beta2=0.999, epsilon=1e-8):
    def handmade(slots, step, rate, max_norm, total):
        norm = total([float(slot.gradient.square().sum()) for slot in slots])
        for weight, gradient, first, second, decay in slots:
            clipped = gradient * min(1, max_norm / norm)
            first.scale_(beta1).add_((1 - beta1) * clipped)
            second.scale_(beta2).add_((1 - beta2) * clipped.square())
            direction = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + epsilon)
            weight.subtract_(rate * (direction + decay * weight))
            gradient.zero_()
        return norm

    return handmade


SIX_STEPS = {"model": "tiny-dense", "max_steps": 6, "pairs_per_step": 2, "weight_decay": 0.01}


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def six_steps(request, tmp_path_factory):
    return finished(**SIX_STEPS, dtype=request.param, output_dir=tmp_path_factory.mktemp("baseline"))


def with_optimizer(kernel, dtype="float32"):
    wb.register("kernel", kernel, replaces="use_fused_adamw")
    return finished(**SIX_STEPS, use_fused_adamw=kernel.__name__, dtype=dtype)


@pytest.mark.parametrize(
    ("kernel", "step"),
    [
        (forgets_its_moments, 1), (stays_at_step_1, 2), (drops_the_decay, 1), (never_clips, 1),
        (skips_the_last_update, 6), (keeps_its_gradients, 2), (resets_at_step_4, 4),
        pytest.param(by_hand(beta1=0.999, beta2=0.9), 1, id="swapped_betas"),
        pytest.param(by_hand(beta2=0.99), 1, id="another_beta2"),
        pytest.param(by_hand(epsilon=1e-6), 1, id="another_epsilon"),
    ],
)  # fmt: skip
def test_a_wrong_optimizer_is_caught_at_the_step_where_it_goes_wrong(six_steps, kernel, step):
    run = with_optimizer(kernel, six_steps.config["dtype"])
    for found in (parity.compare(six_steps, run), parity.compare(run, six_steps)):
        assert (found.verdict, found.parts_at, found.agrees_to) == ("differs", step, step - 1 or None), found.reason
        assert f"step {step}" in found.reason and "rounding" not in found.reason


def test_a_right_optimizer_that_rounds_differently_is_the_same_to_the_last_step(six_steps):
    found = parity.compare(six_steps, with_optimizer(by_hand(), six_steps.config["dtype"]))
    assert (found.verdict, found.agrees_to, found.undecidable) == ("same", 6, False)
    assert found.errors.keys() == parity.TOLERANCES.keys() | parity.LEAST_TOLERANCES.keys()


def test_another_optimizer_in_both_runs_is_no_difference_between_them():
    run = with_optimizer(by_hand(beta2=0.99))
    as_first_released = run.with_contents(
        {name: run.table(name).to_dict("records") for name in run.stored_tables},
        {name: run.arrays[name] for name in parity.TOLERANCES},
    )
    assert [parity.compare(other, run).verdict for other in (run, as_first_released)] == ["same", "same"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "value", "gradient"),
    [(3, 0, 0), (6, 0, 0), (5, 1, 0), (4, 1, 1.5), (4, 1.1, 1.1)],
    ids=["zeros", "zeros_in_the_last_step", "no_gradient", "too_much_gradient", "a_tenth_too_much"],
)
@both_types
def test_a_dispatcher_that_goes_wrong_later_is_caught_there(step, value, gradient, dtype):
    calls = []

    def goes_wrong(x, experts, weights, exchange):
        y = dispatch.alltoallv(x, experts, weights, exchange)
        if x.stop_gradient:  # the reference's pass
            return y
        calls.append(None)
        return gradient * y + (value - gradient) * y.detach() if len(calls) >= step else y

    wb.register("dispatcher", goes_wrong)
    found = verdict({"dispatch": "goes_wrong"}, max_steps=6, model_overrides={"num_hidden_layers": 1}, dtype=dtype)
    assert (found.verdict, found.agrees_to, found.parts_at) == ("differs", step - 1, step), found.reason
    assert "rounding" not in found.reason


@pytest.mark.slow
def test_agreement_is_not_claimed_for_steps_whose_state_went_unrecorded():
    calls = []

    def loses_gradients(x, experts, weights, exchange):
        y = dispatch.alltoallv(x, experts, weights, exchange)
        calls.extend([] if x.stop_gradient else [None])
        return 0 * y + y.detach() if len(calls) == 18 else y

    wb.register("dispatcher", loses_gradients)
    found = verdict({"dispatch": "loses_gradients"}, max_steps=20, model_overrides={"num_hidden_layers": 1})
    assert (found.verdict, found.agrees_to, found.parts_at) == ("differs", 16, 20), found.reason


@pytest.mark.slow
def test_rounding_is_not_offered_for_an_error_that_it_cannot_explain():
    def nudged_and_wrong(x, weight, bias=None, counts=None):
        y = linear.fused(x, weight if counts is None else 1.46 * weight - 0.46 * weight.detach(), bias, counts)
        return y + paddle.linspace(0, 5e-4, 24) if y.shape[1] == 24 else y

    wb.register("kernel", nudged_and_wrong, replaces="use_fused_linear")
    baseline, run = finished(pairs_per_step=16), finished(pairs_per_step=16, use_fused_linear="nudged_and_wrong")
    found = parity.compare(baseline, run)
    assert ties.flipped_tokens(baseline, run, 1) and found.error > 0.4
    assert found.verdict == "differs" and "rounding" not in found.reason


def test_after_a_flipped_token_the_runs_are_the_same_as_far_as_is_shown():
    calls = []

    def nudged_later(x, weight, bias=None, counts=None):
        y = linear.fused(x, weight, bias, counts)
        if y.shape[1] != 24 or y.stop_gradient:
            return y
        calls.append(None)
        return y + paddle.linspace(0, 5e-4, 24) if len(calls) == 2 else y

    wb.register("kernel", nudged_later, replaces="use_fused_linear")
    settings = {"max_steps": 4, "pairs_per_step": 16, "model_overrides": {"num_hidden_layers": 1}}
    study = wb.Study([finished(**settings), finished(**settings, use_fused_linear="nudged_later")])
    found = study.comparisons[1].parity
    assert (found.verdict, found.agrees_to, found.undecidable) == ("same", 1, True), found
    assert "near-tied routing flipped" in found.reason
    assert "trains the same model up to step 1" in " ".join(study.findings())


def altered(baseline, arrays):
    return wb.Run(**baseline.model_dump()).with_contents(baseline.stored_tables, baseline.arrays | arrays)


@pytest.mark.parametrize(
    ("has_flipped", "drifts_at", "expected"),
    [(True, 3, "same"), (True, 4, "same"), (True, None, "differs"), (False, 3, "differs")],
    ids=["flips_that_grew", "in_that_very_step", "a_single_flip", "no_flip"],
)
def test_only_flips_that_have_grown_excuse_a_state_that_is_far_off(has_flipped, drifts_at, expected):
    baseline = finished(max_steps=4, pairs_per_step=16)
    near_ties = baseline.arrays["ties"].copy()  # rows of (update, layer, token, *experts)
    if has_flipped:
        near_ties[np.argmax(near_ties[:, 0] == 2), 3] += 100
    if drifts_at:
        near_ties[near_ties[:, 0] == drifts_at, 2] += 1
    moment = "first moment after 4"
    run = altered(baseline, {"ties": near_ties, moment: 1.5 * baseline.arrays[moment]})
    found = parity.compare_records(baseline, run)
    assert (found.verdict, found.agrees_to) == (expected, 3), found.reason


@pytest.mark.parametrize(("steps", "undecidable"), [(4, False), (5, True)])
def test_rounding_that_has_grown_hides_only_the_steps_after_it(steps, undecidable):
    baseline = finished(model="tiny-dense", max_steps=steps)
    errors = {"first moment after 3": 5e-3, "first moment after 4": 5e-2}
    run = altered(baseline, {name: (1 + error) * baseline.arrays[name] for name, error in errors.items()})
    found = parity.compare_records(baseline, run)
    assert (found.verdict, found.agrees_to, found.undecidable) == ("same", 4, undecidable), found.reason


@pytest.mark.parametrize(
    ("update", "gradient", "is_offered"), [(1 + 1e-6, 1.008, True), (1, 1.008, False), (1 + 1e-6, 1.2, False)]
)
def test_a_second_gradient_that_is_a_little_off_differs_and_may_be_rounding(update, gradient, is_offered):
    baseline = finished(model="tiny-dense", max_steps=2)
    second = baseline.arrays["gradient 2"].copy()
    second[baseline.parameters.index("model.layers.1.input_layernorm.weight")] *= gradient
    run = altered(baseline, {"update": update * baseline.arrays["update"], "gradient 2": second})
    found = parity.compare(baseline, run)
    assert (found.verdict, found.parts_at) == ("differs", 2)
    assert ("try another seed" in found.reason) == is_offered


@pytest.mark.slow
def test_rounding_that_drops_the_other_copy_of_a_prompts_token_is_a_flip():
    def favouring(sign):
        def nudged(x, experts, weights, exchange):
            nudge = sign * 1e-5 * paddle.linspace(0, 1, len(experts))[:, None]
            return dispatch.alltoall_padded(x, experts, weights * (1 + nudge), exchange)

        return nudged

    settings = {"share_prompt": False, "capacity_factor": 1.0, "pairs_per_step": 4}
    for name, sign in {"earlier": -1, "later": 1}.items():
        wb.register("dispatcher", favouring(sign), name=name)
    earlier, later = finished(dispatch="earlier", **settings), finished(dispatch="later", **settings)
    assert ties.flipped_tokens(earlier, later, 1) >= 2
    assert "near-tied routing flipped" in parity.compare_records(earlier, later).reason


@pytest.mark.slow
def test_other_mathematics_is_not_comparable():
    base, other = finished(), finished(beta=0.2)
    assert parity.compare(base, other).reason == "the mathematics differs in beta"
    assert [row.parity.verdict for row in wb.Study([base, other]).comparisons] == ["not comparable"] * 2


def test_a_sketch_estimates_the_true_error():
    wb.register("kernel", unmasked, replaces="use_flash_attention")
    settings = [
        {"model": "tiny-dense", "pairs_per_step": 5, "use_flash_attention": value} for value in (True, "unmasked")
    ]
    (want, got), runs = (wb.gradients(wb.Config(**s)) for s in settings), [finished(**s) for s in settings]
    true = [np.linalg.norm(got[name] - want[name]) / np.linalg.norm(want[name]) for name in runs[0].parameters]
    estimated = distances.relative_errors(*runs, "gradient 1")
    assert np.median(np.abs(np.log(estimated / true))) < math.log(1.12)


def test_a_flip_in_the_reference_is_seen():
    baseline = finished(max_steps=2)
    near_ties = baseline.arrays["ties"].copy()
    near_ties[np.argmax((near_ties[:, 0] == 2) & (near_ties[:, 1] >= baseline.architecture["layers"])), 3] += 100
    run = altered(baseline, {"ties": near_ties})
    assert [ties.flipped_tokens(baseline, run, step) for step in (1, 2)] == [0, 1]
