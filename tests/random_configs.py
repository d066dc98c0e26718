"""Seeded random valid Configs on the presets, each against its one-rank, unfused twin.

The tests take a few. For more: python tests/random_configs.py --help
"""

import argparse
import collections
import functools
import random
import tempfile

import workbench as wb
from support import one_rank_twin
from workbench import rules
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.kernels import TOGGLES
from workbench.catalog.losses import LOSSES
from workbench.results import parity

CHOICES = {
    "model": ["tiny-dense", "tiny-moe", "tiny-moe"],
    "ranks": [1, 2, 2, 3, 4, 4, 4],
    "loss_type": list(LOSSES),
    "pairs_per_step": [1, 2, 3, 5],
    "seed": range(1000),
}
SOMETIMES = {
    "model_overrides": [
        {"tie_word_embeddings": True, "vocab_size": 263},
        {"num_experts_per_tok": 4, "norm_topk_prob": True},
        {"num_experts_per_tok": 1},
    ],
    "tensor_parallel_degree": [2, 2, 4], "pipeline_parallel_degree": [2, 2, 3, 4], "expert_parallel_degree": [1, 2],
    "sequence_parallel": [True], "partial_send_recv": [False], "tensor_parallel_output": [False], "sharding": ["stage1"],
    "dispatch": list(DISPATCHERS), "capacity_factor": [1.0, 2.0], "overlap": ["halves", "paired"], "link": ["10GbE"],
    "micro_batches": [2, 3], "share_prompt": [False], "packing": [False], "recompute": [True],
    "precompute_reference": [True],
    "lora": [True], "hidden_dropout": [0.1], "weight_decay": [0.1], "max_grad_norm": [0.0], "max_seq_len": [48],
    "label_smoothing": [0.1], "sft_loss_ratio": [0.5], "ld_alpha": [0.5], "router_aux_loss_coef": [0.1],
    "f_divergence_type": ["forward_kl", "js_divergence", "alpha_divergence"], "ref_model_update_steps": [1],
    **{toggle: [False] for toggle in TOGGLES},
}  # fmt: skip


# As on clusters. A draw has one of these, and now and then another.
CLUSTERS = [
    {"dispatch": ["two_hop"], "ranks": [4], "ranks_per_node": [2], "model": ["tiny-moe"]},
    {"forced_routing": ["uniform", 3, 6], "model": ["tiny-moe"]},
    {"expert_placement": ["recorded"], "redundant_experts": [0, 6, 12], "model": ["tiny-moe"]},
    {"sharding": ["stage2", "stage3", "stage3"]},
    {"pipeline_parallel_degree": [2], "virtual_pp_degree": [2], "micro_batches": [2, 4]},
    {"recompute": [True], "recompute_granularity": ["full_attn", "core_attn"]},
]


@functools.cache
def _recorded():
    with tempfile.TemporaryDirectory() as folder:
        return wb.run(wb.Config(record_routing=True, max_steps=1, output_dir=folder))


def draw(seed, steps=3, *, clusters=False, **fixed):
    rng = random.Random(seed)
    while True:
        values = {name: rng.choice(options) for name, options in CHOICES.items()} | {"max_steps": steps} | fixed
        extras = {name: rng.choice(options) for name, options in SOMETIMES.items() if rng.random() < 0.35}
        wanted = set(fixed)
        if clusters:
            first = CLUSTERS[seed % len(CLUSTERS)]
            wanted |= set(first)
            for choices in [*(other for other in CLUSTERS if rng.random() < 0.3), first]:
                extras |= {name: rng.choice(options) for name, options in choices.items()}
        if "expert_placement" in extras:
            extras["expert_placement"] = _recorded()
        try:
            config = wb.Config(**values | extras)
            unused = rules.resolve(config).unused
        except wb.ConfigError:
            continue
        if wanted.isdisjoint(unused):
            return config.replace(**dict.fromkeys(unused))


def verdict(config, folder):
    twin = wb.Config(**one_rank_twin(config) | {"capacity_factor": None}, fused=False)
    if config.capacity_factor:  # which tokens are dropped depends on the layout
        twin = config.replace(**dict.fromkeys(TOGGLES), fused=False)
    runs = [wb.run(one.replace(output_dir=folder)) for one in (twin, config)]
    assert [run.error for run in runs] == [None, None], config
    return parity.compare(*runs)


if __name__ == "__main__":
    verdicts, noise = collections.Counter(), collections.defaultdict(list)
    worst = collections.defaultdict(float)
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("fixed", nargs="*", metavar="SETTING=VALUE")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--clusters", action="store_true", help="each has a cluster's way to dispatch or to shard")
    given = parser.parse_args()
    fixed = dict(assignment.split("=") for assignment in given.fixed)
    configs = [draw(seed, given.steps, clusters=given.clusters, **fixed) for seed in range(given.count)]
    for config in sorted(configs, key=lambda config: config.ranks):
        with tempfile.TemporaryDirectory() as folder:
            found = verdict(config, folder)
        verdicts["same, up to some step" if found.undecidable else found.verdict] += 1
        for name, error in found.errors.items() if found.verdict == "same" else ():
            noise[name].append(error)
            if not found.undecidable:
                worst[name] = max(worst[name], error)
        if found.verdict != "same" or found.undecidable:
            print(found.verdict, found.reason, found.errors, config, sep="\n  ", flush=True)
    print(dict(verdicts))
    for name, errors in noise.items():
        errors.sort()
        print(
            f"{name}: median {errors[len(errors) // 2]:.1e},",
            f"95% under {errors[len(errors) * 19 // 20]:.1e}, worst of those judged to the end {worst[name]:.1e}",
        )
