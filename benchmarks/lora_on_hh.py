"""SmolLM2-135M with LoRA on Anthropic's HH pairs: held-out accuracy and margin. About half an hour on two cores.

python benchmarks/lora_on_hh.py hh_helpful_base_test.jsonl.gz
"""

import sys

from scipy.stats import binomtest

import workbench as wb
from workbench.results.statistics import mean_interval

config = wb.Config(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    data=sys.argv[1],
    eval_data=0.1,
    lora=True,
    learning_rate=2e-4,
    lr_scheduler_type="cosine",
    warmup_steps=10,
    max_seq_len=384,
    pairs_per_step=8,
    micro_batches=2,
    max_steps=80,
    save_steps=80,
    stall_seconds=3600,
)
run = wb.run(config)
if run.status != "ok":
    sys.exit(run.error)
margins = run.table("pairs").query("split == 'held-out'")["rewards/margins"]
accuracy = binomtest(int((margins > 0).sum()), len(margins))
low, high = accuracy.proportion_ci(method="wilson")
mean, half, _ = mean_interval(margins.tolist())
print(*run.notices, sep="\n")
print(f"{len(margins)} held-out pairs, after {len(run.steps) * config.pairs_per_step} training pairs")
print(f"accuracy {accuracy.statistic:.3f} (95% Wilson interval {low:.3f} to {high:.3f})")
print(f"margin {mean:.3f} (95% t interval {mean - half:.3f} to {mean + half:.3f})")
print("exported to", wb.export(run, f"{run.config['output_dir']}/export"))
