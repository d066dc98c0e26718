"""The memory-bound kernels against their twins and torch.compile, at two models' widths and 1,024 tokens."""

import peers
import workbench as wb

sweep = wb.sweep_kernels(
    kernels=["rms_norm", "rope", "swiglu", "dropout_add", "moe_permute", "adamw"],
    widths=["SmolLM2-135M", "Qwen2-7B"],
    tokens=1024,
)
wb.shutdown()
print(f"{sweep.about['bytes_per_second'] / 1e9:.1f} GB/s, {sweep.about['flops'] / 1e9:.0f} GFLOP/s")
print(sweep.table.drop(columns=["tokens", "bound"]).to_string(index=False), flush=True)
print(peers.run("peer_parts.py", "kernels"))
