"""Jobs and events come off the wire as they went on, and what does not fit its class is refused."""

import dataclasses
import math

import numpy as np
import pydantic
import pytest

import workbench as wb
from workbench import protocol
from workbench.protocol import Label, Phase, Readings, Span, Transfer
from workbench.runner.prepared import PreparedRun
from workbench.wire import decode, encode


def test_a_job_keeps_its_types():
    @wb.register("loss")
    def linear(s):
        return -s.margin

    prepared = PreparedRun(wb.rules.resolve(wb.Config(loss_type="linear", max_steps=2)))
    job = prepared.training()
    back = decode(encode(job))
    assert isinstance(back, protocol.Train) and back.setup == job.setup
    assert back.schedule.hash_of(2) == prepared.schedule.hash_of(2)


def test_an_event_keeps_its_arrays_its_integer_keys_and_a_loss_that_is_not_finite():
    transfer = Transfer(Label("dispatch", "forward", 3), "all_to_all", "0+1#1", {1: 2**40}, 0.5)
    readings = Readings([Span(0.0, 1.0)], [Phase("forward", 0.0, 1.0)], [transfer])
    routing = np.arange(6).reshape(2, 3).T  # not contiguous
    event = protocol.Stepped(1, readings, math.nan, math.inf, 0.1, [0], np.ones(2), np.empty(0), None, routing=routing)
    back = decode(encode(event))
    assert back.readings == readings and back.readings.transfers[0].label.layer == 3
    assert math.isnan(back.loss) and back.grad_norm == math.inf
    np.testing.assert_array_equal(back.routing, routing)
    assert back.reference.shape == (0,) and back.ties is None


def test_a_wrong_field_or_kind_is_refused():
    done = protocol.Done(1)
    with pytest.raises(pydantic.ValidationError, match="peak_memory"):
        decode(encode(dataclasses.replace(done, peak_memory="much")))
    with pytest.raises(TypeError, match="expected Done from every rank"):
        protocol.all_of(protocol.Done, [done, protocol.Started({})])
