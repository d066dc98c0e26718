"""On the ranks: times one MoE layer under several dispatchers, in shuffled rounds."""

import random
from typing import Any

import numpy as np
import paddle

from workbench import registry
from workbench.config import Config
from workbench.model import ops
from workbench.model.layers import weights_of
from workbench.model.moe import Moe
from workbench.parallel import tape as tapes
from workbench.parallel.experts import ExpertParallel
from workbench.training.parameters import make_buckets
from workbench.training.tasks import Task


def run(task: Task) -> None:
    comm, backward, choices = task.comm, task.job["backward"], task.job.arrays["experts"][:, task.comm.rank]
    layer = ExpertParallel(Moe(ops.select(task.config), "layer", task.model), comm["expert"], task.config, print)
    for bucket in make_buckets(weights_of(layer.inner.experts), comm, False, "float32"):
        bucket.load(task.reader())
    configs = [Config(**values) for values in task.job["configs"]]
    draw = np.random.default_rng(comm.rank)
    hidden, weights = (draw.random((choices.shape[1], n), np.float32) for n in (task.model.hidden, task.model.top_k))

    def once(c: Config, experts: Any) -> dict[str, Any]:
        layer.config, layer.dispatcher = c, registry.DISPATCHERS[c.dispatch].load()
        x, scale = (paddle.to_tensor(array, stop_gradient=not backward) for array in (hidden, weights))
        tape, found = tapes.Tape(comm, "forward"), dict[str, Any]()

        def forward(_: int) -> None:
            y, exchange = layer.dispatch(x, experts, scale)
            tape.later(lambda: y.backward(x.detach()))
            found.update(dropped=exchange.dropped, padding=exchange.padding)

        comm.agree()
        start = comm.clock()
        with paddle.set_grad_enabled(backward):
            tapes.interleave([tape], forward)
        middle = comm.clock()
        tape.backward()
        end = comm.clock()
        phases = [("forward", start, middle), ("backward", middle, end)]
        return found | {"windows": [(start, end)], "phases": phases, "transfers": task.ledger()}

    for number in range(-1, task.job["rounds"]):  # the first is warm-up
        for c in random.Random(number).sample(configs, len(configs)):  # the same order on all ranks
            result = once(c, choices[number % len(choices)].astype(np.int64))
            if number >= 0:
                task.emit("sample", step=number, dispatch=c.dispatch, **result)
