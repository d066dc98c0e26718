"""Checks that run inside real ranks. `test_engines.py` starts them under each engine."""

import os
import sys
import threading
import time
from functools import partial

import numpy as np

from workbench.worker import process

process.prepare(1)

import paddle  # noqa: E402

from workbench import Config, rules  # noqa: E402
from workbench.catalog.dispatchers import DISPATCHERS  # noqa: E402
from workbench.model import ops  # noqa: E402
from workbench.model.layers import weights_of  # noqa: E402
from workbench.model.moe import Moe  # noqa: E402
from workbench.parallel import tape as tapes  # noqa: E402
from workbench.parallel.communicator import Communicator, Label  # noqa: E402
from workbench.parallel.experts import ExpertParallel  # noqa: E402
from workbench.parallel.narrow import for_activations  # noqa: E402
from workbench.topology.grid import Grid  # noqa: E402
from workbench.training.memory import Buffers  # noqa: E402
from workbench.training.parameters import Parameters  # noqa: E402
from workbench.weights.stored import draw  # noqa: E402
from workbench.worker.rank import Rank  # noqa: E402

LABEL = Label("metrics")


def equal(tensor, array):
    np.testing.assert_array_equal(tensor.numpy(), array)


def contract(comm):
    """Each collective's result and its line in the ledger."""
    world, n, me = comm["world"], comm["world"].size, comm.rank

    def booked():
        (transfer,) = comm.drain()
        return sum(transfer.sent.values())

    for dtype in ("float32", "float64", "int32"):
        everyone = np.arange(n * 2 * n * 3).reshape(n, 2 * n, 3).astype(dtype)
        own, size = lambda: paddle.to_tensor(everyone[me]), everyone[0].nbytes  # noqa: B023
        equal(world.all_gather(own(), LABEL).wait(), everyone.reshape(-1, 3))
        assert booked() == (n - 1) * size
        equal(world.reduce_scatter(own(), LABEL).wait(), everyone.sum(0)[2 * me : 2 * me + 2])
        assert booked() == (n - 1) * size / n
        equal(world.all_reduce(own(), LABEL).wait(), everyone.sum(0))
        assert booked() == 2 * (n - 1) * size / n
        equal(world.all_reduce(own(), LABEL, largest=True).wait(), everyone[-1])
        comm.drain()
        equal(world.broadcast(own(), LABEL).wait(), everyone[0])
        assert booked() == (n - 1) * size * (me == 0)

    # Whole numbers up to 256 are exact in bfloat16.
    everyone = np.arange(n * n * 2).reshape(n, n * 2).astype("float32")
    narrow = for_activations(world, Config(dtype="bfloat16", device="cpu"))
    equal(narrow.all_gather(paddle.to_tensor(everyone[me]), LABEL).wait(), everyone.ravel())
    assert booked() == (n - 1) * everyone[0].nbytes / 2
    equal(narrow.reduce_scatter(paddle.to_tensor(everyone[me]), LABEL).wait(), everyone.sum(0)[2 * me : 2 * me + 2])
    equal(narrow.all_reduce(paddle.to_tensor(everyone[me]), LABEL).wait(), everyone.sum(0))
    equal(narrow.all_gather(paddle.to_tensor([1 + 2**-9]), LABEL).wait(), np.ones(n))  # its own part is rounded too
    comm.drain()

    splits = np.arange(n * n).reshape(n, n) % 3  # uneven, with zeros
    rows = paddle.to_tensor(np.repeat(10.0 * me + np.arange(n), splits[me])[:, None], "float32")
    got = world.all_to_all(rows, splits[me].tolist(), splits[:, me].tolist(), LABEL).wait()
    equal(got[:, 0], np.repeat(10.0 * np.arange(n) + me, splits[:, me]))
    assert booked() == 4 * (splits[me].sum() - splits[me, me])

    # In place on slices of a larger buffer, as buckets are.
    flat = paddle.arange(3 * n, dtype="float32")
    world.reduce_scatter(flat, LABEL, out=flat[3 * me : 3 * me + 3]).wait()
    world.all_gather(flat[3 * me : 3 * me + 3].clone(), LABEL, out=flat).wait()
    equal(flat, n * np.arange(3 * n))

    # Large sends both ways before any receive, and waits in another order than the starts.
    neighbours = [peer for peer in (me - 1, me + 1) if 0 <= peer < n]
    sends = [comm.send(peer, paddle.full([2**21], me, "float32"), LABEL) for peer in neighbours]
    first, second = (world.all_reduce(paddle.full([5], value, "float32"), LABEL) for value in (1, 2))
    comm.keep_moving()
    for peer in neighbours:
        equal(comm.receive(peer, [2**21], "float32", LABEL).wait(), peer)
    equal(second.wait(), 2 * n)
    equal(first.wait(), n)
    for send in sends:
        send.wait()
    time.sleep(0.01 * me)
    assert comm.all_reduce_max(me) == n - 1


def layer_cases(comm, seeds):
    """Seeded MoE layers with awkward routing, against the plain block run on all tokens by one rank."""
    n, me = comm["world"].size, comm.rank
    for seed in seeds:
        rng = np.random.default_rng(seed)
        experts, fused, overlap = n * int(rng.choice([1, 3])), bool(seed % 2), bool(seed // 2 % 2)
        top_k = int(rng.choice([1, 2, experts]))
        counts = rng.choice([0, 0, 1, 7, 30], (n, 1 + overlap))
        counts[rng.integers(n), 0] += 1
        favour = rng.choice([0.0, 100.0]) * (np.arange(experts) == rng.integers(experts))  # all tokens to one expert
        total = counts.sum()
        chosen = np.argsort(-rng.random((total, experts)) - favour, axis=1)[:, :top_k]
        x, weights, slope = (rng.standard_normal((total, width), np.float32) for width in (16, top_k, 16))
        shape = {"hidden_size": 16, "num_experts": experts, "num_experts_per_tok": top_k, "initializer_range": 0.3}

        def block(name, group, fused=fused, shape=shape, overlap=overlap):
            resolved = rules.resolve(
                Config(model_overrides=shape, dispatch=name, fused=fused, dual_batch_overlap=overlap)
            )
            moe = Moe(ops.select(resolved.config), "moe", resolved.architecture)
            layer = ExpertParallel(moe, group, resolved.config, print) if group else moe
            parameters = Parameters(weights_of(layer), comm, resolved.config, Buffers(), trains=False)
            parameters.load(lambda piece: draw(piece, resolved.architecture, 0))
            for weight in weights_of(layer):
                weight.value.stop_gradient = False
            return layer, weights_of(moe.experts)

        def leaves(rows, x=x, weights=weights):
            return [paddle.to_tensor(array[rows], stop_gradient=False) for array in (x, weights)]

        plain, plain_weights = block("alltoallv", None, fused=False)
        whole = leaves(slice(None))
        want = plain.run_experts(whole[0], chosen, whole[1]) + plain.shared(whole[0])
        want.backward(paddle.to_tensor(slope))
        ends = counts.cumsum().reshape(counts.shape)[me]
        halves = [slice(end - count, end) for end, count in zip(ends, counts[me], strict=True)]

        for name in DISPATCHERS:
            (layer, held), inputs, outputs = (block(name, comm["expert"]), [leaves(rows) for rows in halves], {})

            def forward(half, layer=layer, inputs=inputs, outputs=outputs, halves=halves, chosen=chosen, slope=slope):
                outputs[half] = layer.dispatch(inputs[half][0], chosen[halves[half]], inputs[half][1])[0]
                tapes.current().add_loss((outputs[half] * paddle.to_tensor(slope[halves[half]])).sum())

            recorded = [tapes.Tape(comm, "forward") for _ in halves]
            tapes.interleave(
                [tapes.Pass("forward", tape, partial(forward, half)) for half, tape in enumerate(recorded)]
            )
            tapes.interleave([tapes.Pass("backward", tape, tape.backward) for tape in recorded])
            own = slice(me * experts // n, (me + 1) * experts // n)
            pairs = (
                [(a.value.grad, b.value.grad.numpy()[own]) for a, b in zip(held, plain_weights, strict=True)]
                if not fused
                else []
            )
            if fused:  # gate and up are joined
                gate, up, down = (weight.value.grad.numpy()[own] for weight in plain_weights)
                pairs = [(held[0].value.grad, np.concatenate([gate, up], axis=1)), (held[1].value.grad, down)]
            for half, rows in enumerate(halves):
                pairs += [(outputs[half], want.numpy()[rows])]
                pairs += [(got.grad, leaf.grad.numpy()[rows]) for got, leaf in zip(inputs[half], whole, strict=True)]
            for got, expected in pairs:
                error = np.linalg.norm((0 if got is None else got.numpy()) - expected)
                assert error <= 1e-4 * np.linalg.norm(expected), (seed, name, counts)


if __name__ == "__main__":
    engine = Rank(sys.argv[1], "cpu", print, threading.Event()).engine
    try:
        contract(Communicator(engine, Grid(engine.size, pipeline=engine.size)))
        comm = Communicator(engine, Grid(engine.size, expert=engine.size))
        layer_cases(comm, range(100 * engine.size, 100 * engine.size + 16))
        comm.barrier()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    print("passed", flush=True)
