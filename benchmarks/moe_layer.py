"""One MoE block, router included, forward and backward, on one thread and 1,024 tokens."""

import statistics
import time
from collections.abc import Callable

from workbench.worker import process

process.prepare(threads=1)

import numpy as np  # noqa: E402
import paddle  # noqa: E402

import peers  # noqa: E402
from workbench import Config, rules  # noqa: E402
from workbench.data.batches import pack  # noqa: E402
from workbench.data.tokens import Example  # noqa: E402
from workbench.model import ops  # noqa: E402
from workbench.model.layers import weights_of  # noqa: E402
from workbench.model.moe import Moe  # noqa: E402
from workbench.parallel.communicator import Communicator  # noqa: E402
from workbench.topology.grid import Grid  # noqa: E402
from workbench.training.memory import Buffers  # noqa: E402
from workbench.training.parameters import Parameters  # noqa: E402
from workbench.weights.stored import draw  # noqa: E402
from workbench.worker.kernel_timing import seconds  # noqa: E402
from workbench_kernels import linear  # noqa: E402

BATCH = pack([Example(*(np.ones(n, np.int64) for n in (513, 256, 256)), 0)], [0], share_prompt=True, packing=True)
in_products = [0.0]


def timed(product: Callable) -> Callable:
    """Counts only the experts' products: the router's is overhead."""

    def call(*arguments: object) -> None:
        start = time.perf_counter()
        product(*arguments)
        if any(np.ndim(argument) == 3 and len(argument) > 1 for argument in arguments):  # a stack of experts
            in_products[0] += time.perf_counter() - start

    return call


def block(hidden: int, experts: int, top_k: int, width: int) -> Moe:
    shape = {
        "hidden_size": hidden,
        "num_local_experts": experts,
        "num_experts_per_tok": top_k,
        "intermediate_size": width,
    }
    resolved = rules.resolve(Config(model_overrides={"model_type": "granitemoe", **shape}))
    moe = Moe(ops.select(resolved.config), "moe", resolved.architecture)
    parameters = Parameters(weights_of(moe), Communicator(None, Grid(1)), resolved.config, Buffers(), trains=True)
    parameters.load(lambda piece: draw(piece, resolved.architecture, 0))
    return moe


def plain_loop(moe: Moe) -> Callable:
    """Expert by expert: gather its tokens, run it, and index-add the weighted result."""
    stacks = moe.experts.gate_up[0].weight.value, moe.experts.down.weight.value
    gate_up, down = ([paddle.to_tensor(w, stop_gradient=False) for w in stack.numpy()] for stack in stacks)

    def forward(x: paddle.Tensor, batch: object) -> paddle.Tensor:
        experts, weights, _ = moe.choose(moe.scores(x), batch)
        out = paddle.zeros_like(x)
        flat = weights.reshape([-1, 1])
        for expert in np.unique(experts):
            copies = np.flatnonzero(experts == expert)
            tokens = paddle.to_tensor(copies // moe.model.top_k)
            gate, up = paddle.matmul(paddle.gather(x, tokens), gate_up[expert], transpose_y=True).chunk(2, axis=1)
            y = paddle.matmul(paddle.nn.functional.silu(gate) * up, down[expert], transpose_y=True)
            out = paddle.index_add(out, tokens, 0, y * paddle.gather(flat, paddle.to_tensor(copies)))
        return out

    return forward


linear._times_weight = timed(linear._times_weight)
linear._add_weight_gradient = timed(linear._add_weight_gradient)
for shape in ((1024, 32, 8, 512), (128, 16, 2, 64)):
    moe = block(*shape)
    x = paddle.randn([1024, shape[0]])
    slope = paddle.randn([1024, shape[0]])
    x.stop_gradient = False
    loop = plain_loop(moe)
    np.testing.assert_allclose(moe(x, BATCH).numpy(), loop(x, BATCH).numpy(), atol=1e-4)
    rounds = []
    for _ in range(6):
        in_products[0] = 0.0
        start = time.perf_counter()
        fused = seconds(lambda: moe(x, BATCH).backward(slope), 0.2)  # noqa: B023
        outside = 1 - in_products[0] / (time.perf_counter() - start)
        rounds.append((fused, outside, seconds(lambda: loop(x, BATCH).backward(slope), 0.2)))  # noqa: B023
    fused, outside, plain = (statistics.median(values[1:]) for values in zip(*rounds, strict=True))
    print(f"hidden {shape[0]}: fused {fused * 1e3:.1f} ms, {outside:.1%} outside the experts' products;", end=" ")
    print(f"plain loop {plain * 1e3:.1f} ms, {plain / fused:.2f}x", flush=True)
print(peers.run("peer_parts.py", "moe"))
