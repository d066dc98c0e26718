"""The settings that a run does not read, and why."""

from collections.abc import Iterator, Sequence
from itertools import chain

from workbench.catalog.architecture import Architecture
from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.families import FAMILIES
from workbench.catalog.kernels import EXPERTS, JOINS, KERNELS
from workbench.catalog.losses import LOSSES
from workbench.config import Config
from workbench.rules.derived import grid_of, needs_reference
from workbench.weights.describe import idle_overrides

Unused = Iterator[tuple[Sequence[str], str]]
"""Settings, and why a run does not read them."""

_OF_DISPATCH = (
    "dispatch", "capacity_factor", "overlap", "dual_batch_overlap", "expert_parallel_degree", "dispatch_dtype",
    "forced_routing", "expert_placement", "redundant_experts",
    *(kernel.toggle.name for kernel in KERNELS.values() if kernel.toggle and kernel.only_in == EXPERTS),
)  # fmt: skip

OF_EVALUATION = ("eval_steps", "keep_best_checkpoint", "eval_replies", "reply_tokens", "quality_resolution")


def _unused_in_training(c: Config) -> Unused:
    read = {field for name in c.losses for field in LOSSES[name].reads}
    optional = {field for loss in LOSSES.values() if not loss.user_code for field in loss.reads}
    yield sorted(optional - read), f"the {' + '.join(c.losses)} loss does not read it"
    if "f_divergence_type" not in read or c.f_divergence_type != "alpha_divergence":
        yield ["f_alpha_divergence_coef"], "only f_divergence_type='alpha_divergence' reads it"
    if not needs_reference(c):
        yield ["precompute_reference", "ref_model_update_steps"], "there is no reference model"
    if not c.lora:
        yield ["lora_rank", "lora_alpha", "lora_target_modules", "lora_experts"], "lora is off"
    if not c.recompute:
        yield ["recompute_granularity"], "recompute is off"
    if c.max_steps:
        yield ["num_train_epochs"], "max_steps is given"
    if not c.save_steps:
        yield ["save_total_limit"], "save_steps is not set"
    if c.eval_data is None:
        yield OF_EVALUATION, "there is no eval_data"
    if not isinstance(c.eval_data, float):
        yield ["split_seed"], "eval_data is not a share of the data"
    if c.eval_replies == 0:
        yield ["reply_tokens"], "eval_replies is 0"
    if c.rounds == 0:
        yield ["resolution", "timing_seconds"], "rounds is 0"


def _unused_in_model(c: Config, model: Architecture) -> Unused:
    if not model.experts:
        overrides = [f"model_overrides.{key}" for key in idle_overrides(model.family, c.model_overrides)]
        yield [*_OF_DISPATCH, "record_routing", "router_aux_loss_coef", *overrides], "the model has no experts"
        yield ["lora_experts"], "the model has no experts"
    for kernel in KERNELS.values():
        if kernel.toggle and kernel.only_in and not kernel.only_in.is_in(model):
            yield [kernel.toggle.name], f"the model has no {kernel.only_in.name}"
    if c.trainer == "paddlenlp":
        yield _OF_DISPATCH, "PaddleNLP has no dispatcher"
        theirs = FAMILIES[model.family].paddlenlp
        if theirs and not theirs.joins_projections:
            yield JOINS, f"PaddleNLP's {model.family} never joins projections"
    if "capacity_factor" not in DISPATCHERS[c.dispatch].reads:
        yield ["capacity_factor"], f"{c.dispatch} drops nothing"
    if c.dispatch_dtype == c.dtype:
        yield ["dispatch_dtype"], f"tokens travel in {c.dtype} anyway"
    if (c.expert_parallel_degree or c.ranks // c.pipeline_parallel_degree) == 1:
        yield ["expert_placement", "redundant_experts"], "each rank holds all the experts"
    if c.expert_placement == "contiguous":
        yield ["redundant_experts"], "only a recorded run as expert_placement tells which experts are busy"


def _is_partly_whole(model: Architecture) -> bool:
    """Whether attention or a dense MLP has weights that a tensor group does not split."""
    norms_each_head = model.qk_norm and not model.qk_norm_across_heads
    return norms_each_head or model.latent_rank > 0 or model.output_bias or model.mlp_bias


def _sums_gradients(c: Config, model: Architecture) -> bool:
    """Whether any weight is held by several ranks whose gradients are added up."""
    grid = grid_of(c)
    whole_on_tensor_ranks = bool(model.experts or c.lora or c.sequence_parallel) or _is_partly_whole(model)
    return grid.data > 1 or (grid.tensor > 1 and whole_on_tensor_ranks) or (grid.pipeline > 1 and model.tied)


def _unused_in_layout(c: Config, model: Architecture) -> Unused:
    if c.tensor_parallel_degree == 1:
        yield ["sequence_parallel", "tensor_parallel_output"], "tensor_parallel_degree is 1"
    if c.pipeline_parallel_degree == 1:
        yield ["virtual_pp_degree"], "pipeline_parallel_degree is 1"
    if 1 in (c.tensor_parallel_degree, c.pipeline_parallel_degree):
        yield ["partial_send_recv"], "it needs both tensor and pipeline parallelism"
    if c.ranks == 1:
        yield ["link", "intra_node_link", "ranks_per_node", "sharding", "backend", "hosts"], "there is one rank"
    if not _sums_gradients(c, model):
        yield ["sharding"], "no gradient is summed over several ranks"
    if (c.ranks_per_node or 1) == 1:
        yield ["intra_node_link"], "ranks_per_node is 1"
    elif c.ranks_per_node == c.ranks:
        yield ["link"], "all ranks are in one node; see intra_node_link"


def unused_settings(c: Config, model: Architecture) -> dict[str, str]:
    """Each with the first reason that applies."""
    unused: dict[str, str] = {}
    for fields, reason in chain(_unused_in_training(c), _unused_in_model(c, model), _unused_in_layout(c, model)):
        unused = dict.fromkeys(fields, reason) | unused
    return unused
