"""Faults are planted as a user would, by registering code, and parity must catch each."""

import math

import numpy as np
import paddle
import pytest

import workbench as wb
from support import finished
from workbench.parallel import dispatch
from workbench.results import parity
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


def test_doubled_expert_gradients():
    wb.register("kernel", doubled_experts, replaces="use_fused_linear")
    found = verdict({"use_fused_linear": "doubled_experts"}, ranks=2)
    assert (found.verdict, found.error) == ("differs", pytest.approx(1))
    assert ".experts." in found.parameter and found.parameter in found.reason


def test_a_router_with_no_gradient():
    wb.register("dispatcher", deaf_router)
    found = verdict({"dispatch": "deaf_router"}, ranks=2)
    assert found.verdict == "differs" and found.parameter.endswith("mlp.gate.weight")


def test_a_dropped_mask():
    wb.register("kernel", unmasked, replaces="use_flash_attention")
    assert verdict({"use_flash_attention": "unmasked"}).verdict == "differs"


def test_a_wrong_bias_correction():
    wb.register("kernel", late_correction, replaces="use_fused_adamw")
    found = verdict({"use_fused_adamw": "late_correction"}, warmup_steps=1)
    assert found.verdict == "differs" and found.reason.startswith("update")
    assert found.errors["gradient 1"] == 0


def test_an_unreduced_lora_gradient():
    def unreduced(x, weight, bias=None, counts=None):
        """Rank 1's share never reaches the adapters."""
        import os

        lost = os.environ.get("PMI_RANK") == "1" and not weight.stop_gradient
        return linear.fused(x, weight.detach() if lost else weight, bias, counts)

    wb.register("kernel", unreduced, replaces="use_fused_linear")
    found = verdict({"use_fused_linear": "unreduced"}, lora=True, ranks=2)
    assert found.verdict == "differs" and "lora_B" in found.parameter


def test_flipped_routing_is_named():
    def nudged(x, weight, bias=None, counts=None):
        y = linear.fused(x, weight, bias, counts)
        return y + paddle.linspace(0, 5e-4, 24) if y.shape[1] == 24 else y

    wb.register("kernel", nudged, replaces="use_fused_linear")
    found = verdict({"use_fused_linear": "nudged"}, pairs_per_step=16)
    assert found.verdict == "differs" and "near-tied routing flipped" in found.reason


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
    estimated = parity.relative_errors(*runs, "gradient 1")
    assert np.median(np.abs(np.log(estimated / true))) < math.log(1.12)
