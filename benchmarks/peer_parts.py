"""torch.compile on three kernels, or transformers' Granite MoE block. Runs in the peers' environment."""

import functools
import statistics
import sys
import timeit
from collections.abc import Callable

import torch


def milliseconds(
    function: Callable[..., torch.Tensor], *inputs: torch.Tensor, calls: int = 5, also: tuple = ()
) -> float:
    slope = torch.randn_like(function(*inputs))
    wanted = [x for x in (*inputs, *also) if x.requires_grad]
    times = timeit.repeat(lambda: torch.autograd.grad(function(*inputs), wanted, slope), number=calls, repeat=4)
    return statistics.median(times[1:]) / calls * 1e3


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def swiglu(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


leaf = functools.partial(torch.randn, requires_grad=True)
if sys.argv[1] == "kernels":
    for widths, (hidden, mlp, heads) in {"SmolLM2-135M": (576, 1536, 9), "Qwen2-7B": (3584, 18944, 28)}.items():
        angles = torch.randn(2, 1024, 1, hidden // heads)
        for function, inputs in {
            rms_norm: (leaf(1024, hidden), leaf(hidden)),
            rope: (leaf(1024, heads, hidden // heads), *angles),
            swiglu: (leaf(1024, 2 * mlp),),
        }.items():
            compiled = torch.compile(function, dynamic=False)
            print(
                f"torch.compile {function.__name__} at {widths}: {milliseconds(compiled, *inputs):.2f} ms", flush=True
            )
else:
    from transformers.models.granitemoe import modeling_granitemoe as granite

    torch.set_num_threads(1)
    for hidden, experts, top_k, width in ((1024, 32, 8, 512), (128, 16, 2, 64)):
        for implementation in ("eager", "grouped_mm"):
            config = granite.GraniteMoeConfig(
                hidden_size=hidden, num_local_experts=experts, num_experts_per_tok=top_k, intermediate_size=width
            )
            config._experts_implementation = implementation
            block = granite.GraniteMoeMoE(config)
            for parameter in block.parameters():
                torch.nn.init.normal_(parameter, std=0.02)
            time = milliseconds(
                block, leaf(1, 1024, hidden), calls=1 if hidden > 500 else 10, also=tuple(block.parameters())
            )
            print(f"transformers, {implementation}, hidden {hidden}: {time:.1f} ms", flush=True)
