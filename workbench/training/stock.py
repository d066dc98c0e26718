"""PaddleNLP's own DPOTrainer and model classes, on the workbench's batches and starting weights.

Its loop, criterion, optimizer and scheduler run as they are. This module only feeds them and reads the
clock. What the workbench adds (batch layout, gradient norm, fingerprints) is off the clock.
"""

import gc
import math
import tempfile
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
import paddlenlp.transformers
from paddle import Tensor
from paddlenlp.trainer import TrainerCallback, TrainingArguments
from paddlenlp.transformers.model_utils import no_init_weights
from paddlenlp.trl import DPOTrainer
from paddlenlp.utils.log import logger

from workbench.config import Config
from workbench.data.batches import Array, Batch, pack
from workbench.data.schedule import Schedule
from workbench.data.tokens import Example
from workbench.model.describe import CLASSES, config_json
from workbench.model.names import Layout
from workbench.model.weights import Piece
from workbench.rules import needs_reference
from workbench.training import fingerprint, stock_repairs  # noqa: F401
from workbench.training.loop import parity_steps
from workbench.training.parameters import Reader
from workbench.training.tasks import Task
from workbench_kernels._buffers import view

logger.set_level("WARNING")
warnings.filterwarnings("ignore", r"(?s).*swiglu.*is deprecated")  # PaddleNLP's own call
gc.freeze()  # as the worker does for Paddle's objects


def build_model(layout: Layout, read: Reader, positions: int) -> Any:
    kind = getattr(paddlenlp.transformers, CLASSES[layout.model.family])
    config = kind.config_class(**config_json(layout.model), max_position_embeddings=positions, use_cache=False)
    # LlamaConfig's constructor takes these two, and then resets them.
    config.fuse_attention_qkv, config.fuse_attention_ffn = layout.joined_qkv, layout.joined_ffn
    with no_init_weights():
        model = kind(config)
    parameters = dict(model.named_parameters())
    for name, shape, where in layout.places():
        where.put(view(parameters[where.key]), read(Piece.whole(name, *shape)))
    return model


def named_values(model: Any, layout: Layout, *, gradients: bool) -> Iterator[tuple[Piece, Array]]:
    """Weights or gradients, under their global names and as [outputs, inputs]."""
    parameters = dict(model.named_parameters())
    for name, shape, where in layout.places():
        tensor = parameters[where.key].grad if gradients else parameters[where.key]
        unused = tensor is None  # an expert that has had no token
        yield Piece.whole(name, *shape), np.zeros(shape, np.float32) if unused else where.take(view(tensor))


def stock_inputs(batch: Batch, examples: Sequence[Example]) -> dict[str, Tensor]:
    """A batch with shared prompts, as PaddleNLP's collator would give it."""
    size = len(batch.tokens)
    width = size // batch.rows
    mask = np.zeros((size, width), bool)  # [query, key within the query's row]
    for start, end, prefix_start, prefix_end in batch.spans:
        row = start // width * width
        mask[start:end, start - row : end - row] = np.tri(end - start, dtype=bool)
        if prefix_end > prefix_start:
            mask[start:end, prefix_start - row : prefix_end - row] = True

    lengths = np.array([[len(examples[p].chosen), len(examples[p].rejected)] for p in batch.pairs])
    is_chosen = np.repeat(np.tile([1, 0], len(lengths)), lengths.ravel())
    # PaddleNLP predicts the sum of its two label arrays, and counts chosen tokens as the labels that are
    # not 0. Moving 1 from one array to the other makes token 0 count like any other.
    chosen, rejected = np.zeros((2, size), np.int64)
    chosen[batch.targets] = is_chosen * (batch.labels + 1)
    rejected[batch.targets] = batch.labels - chosen[batch.targets]

    totals = lengths.sum(axis=1)
    rows, starts = np.divmod(batch.targets[np.cumsum(totals) - totals], width)
    arrays = {
        "input_ids": batch.tokens.ids.reshape(-1, width),
        "position_ids": batch.tokens.positions.reshape(-1, width),
        "attention_mask": mask.reshape(-1, 1, width, width),
        "chosen_labels": chosen.reshape(-1, width),
        "rejected_labels": rejected.reshape(-1, width),
        "response_indexs": np.column_stack([rows, starts, starts + lengths[:, 0], starts + totals]),
    }
    return {name: paddle.to_tensor(values) for name, values in arrays.items()}


def _arguments(c: Config, steps: int, folder: str) -> TrainingArguments:
    constant = c.lr_scheduler_type == "constant"  # which in PaddleNLP would skip the warm-up
    return TrainingArguments(
        output_dir=folder, device="cpu", seed=c.seed, max_steps=steps,
        per_device_train_batch_size=1, recompute=c.recompute,
        learning_rate=c.learning_rate, warmup_steps=c.warmup_steps,
        lr_scheduler_type="constant_with_warmup" if constant else c.lr_scheduler_type,
        weight_decay=c.weight_decay, max_grad_norm=c.max_grad_norm,
        save_strategy="no", logging_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip


def _dpo_config(c: Config) -> types.SimpleNamespace:
    """Its class is in PaddleNLP's launch script, which the package does not include."""
    same = {
        "beta", "label_smoothing", "sft_loss_ratio", "pref_loss_ratio", "simpo_gamma", "dpop_lambda",
        "ref_model_update_steps", "lora",
    }  # fmt: skip
    return types.SimpleNamespace(
        **c.model_dump(include=same),
        loss_type="or" if c.losses == ("orpo",) else c.losses[0],
        reference_free=not needs_reference(c),
    )


class _Watch(TrainerCallback):
    """Times the phases of each step, and sends the events that `loop` sends."""

    def __init__(self, task: Task, layout: Layout, model: Any, compared: list[int]) -> None:
        self.task, self.layout, self.model, self.compared = task, layout, model, compared
        self.passes = ("reference", "policy") if needs_reference(task.config) else ("policy",)

    def begin(self, number: int, batch: Batch) -> None:
        self.number, self.batch = number, batch
        self.nll: list[Tensor] = []  # of each pass
        self.phases: list[tuple[str, float, float]] = []
        self.since = self.task.comm.clock()

    def end_phase(self, name: str) -> None:
        start, self.since = self.since, self.task.comm.clock()
        self.phases.append((name, start, self.since))
        self.task.comm.pulse.beats += 1

    def scored(self, _layer: Any, _inputs: Any, nll: Tensor) -> None:
        if self.passes[len(self.nll)] == "reference":
            self.end_phase("reference")
        self.nll.append(nll.detach())

    def forward_done(self, loss: Tensor) -> None:
        self.loss = loss.detach()
        self.end_phase("forward")

    def fingerprint(self, name: str, *, gradients: bool) -> None:
        if (how := self.task.job["fingerprints"].get(name)) is not None:
            found = named_values(self.model, self.layout, gradients=gradients)
            parts = ((piece, 0, values.ravel()) for piece, values in found)
            self.task.emit("fingerprint", fingerprint.summarise(parts, exact=how == "whole"), name=name)

    def on_optimizer_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        self.end_phase("backward")
        flats = [view(p.grad).ravel() for p in self.model.parameters() if p.grad is not None]
        self.norm = math.sqrt(sum(np.einsum("i,i->", flat, flat, dtype=np.float64) for flat in flats))
        self.rate = optimizer.get_lr()
        self.parity = self.compared.index(self.number) + 1 if self.number in self.compared else None
        if self.parity:
            self.fingerprint(f"gradient {self.parity}", gradients=True)
            self.fingerprint(f"weights {self.parity}", gradients=False)
        self.since = self.task.comm.clock()

    def on_optimizer_end(self, *_: Any, **__: Any) -> None:
        self.end_phase("optimizer")
        targets, phases = self.batch.targets, self.phases
        scores = {"reference": np.zeros(len(targets), np.float32)}
        scores |= {name: -nll.numpy().ravel()[targets] for name, nll in zip(self.passes, self.nll, strict=True)}
        self.task.emit(
            "step", scores,
            step=self.number, windows=[(phases[0][1], phases[-2][2]), phases[-1][1:]], phases=phases,
            transfers=[], loss=float(self.loss), balance_loss=0.0, grad_norm=self.norm,
            learning_rate=self.rate, counts={}, parity=self.parity, pairs=self.batch.pairs,
        )  # fmt: skip
        if self.compared == [self.number]:  # a run of one update
            self.fingerprint("weights 2", gradients=False)


class _Trainer(DPOTrainer):
    """Its data set is the step numbers, so that each step gets exactly the native trainer's pairs."""

    def __init__(self, schedule: Schedule, packing: bool, watch: _Watch, **options: Any) -> None:
        # ignore_eos_token, which the launch script sets, would drop each rejected response's first token.
        super().__init__(data_collator=np.array, callbacks=[watch], ignore_eos_token=False, **options)
        self.schedule, self.packing, self.watch = schedule, packing, watch
        self.dpo_criterion.logprobs.register_forward_post_hook(watch.scored)

    def _wrap_ref_model(self, model: Any) -> Any:
        return model  # the original needs a fleet of several processes

    def _get_train_sampler(self) -> Any:
        return paddle.io.BatchSampler(self.train_dataset, batch_size=1)  # the original shuffles

    def training_step(self, model: Any, inputs: Tensor) -> Tensor:
        number = int(inputs)
        examples = [self.schedule.examples[i] for i in self.schedule.step(number)]
        batch = pack(examples, range(len(examples)), share_prompt=True, packing=self.packing)
        tensors = stock_inputs(batch, examples)
        self.watch.begin(number, batch)
        return super().training_step(model, tensors)

    def compute_loss(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        loss = super().compute_loss(model, inputs)
        self.watch.forward_done(loss)
        return loss


def _run(task: Task, schedule: Schedule, steps: list[int], compared: list[int]) -> None:
    c = task.config
    layout = Layout(task.model, True, bool(c.fuse_attention_qkv), bool(c.fuse_attention_ffn))
    model = build_model(layout, task.reader(), c.max_seq_len)
    reference = build_model(layout, task.reader(), c.max_seq_len) if needs_reference(c) else None
    implementations = {"trainer": f"PaddleNLP {paddlenlp.__version__}"} | {
        toggle: "one product" if getattr(c, toggle) else "separate products"
        for toggle in ("fuse_attention_qkv", "fuse_attention_ffn")
    }
    task.emit("started", implementations=implementations)
    with tempfile.TemporaryDirectory() as folder:  # it insists on one, and writes nothing there
        _Trainer(
            schedule, c.packing, _Watch(task, layout, model, compared),
            model=model, ref_model=reference, dpo_config=_dpo_config(c), train_dataset=steps,
            args=_arguments(c, len(steps), folder),
        ).train()  # fmt: skip


def train(task: Task) -> None:
    schedule = Schedule.from_arrays(task.job.arrays, task.config.pairs_per_step)
    _run(task, schedule, list(range(1, schedule.steps + 1)), parity_steps(task, 1, schedule.steps))


def replay(task: Task) -> None:
    """A timing round: the job's steps from fresh weights, and nothing else."""
    _run(task, Schedule.from_arrays(task.job.arrays, task.config.pairs_per_step), task.job["steps"], [])
