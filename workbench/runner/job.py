"""Everything that is settled in the notebook before ranks start: tokens, files, identity."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from workbench.config import Config
from workbench.data.batches import Array
from workbench.data.schedule import datasets_of, plan_steps
from workbench.data.tokens import load_tokenizer
from workbench.errors import refuse
from workbench.files import cache_dir, digest, write_atomically
from workbench.model.source import find_model
from workbench.model.stored import WeightFiles
from workbench.results import checkpoints
from workbench.results.environment import environment
from workbench.rules import Resolved
from workbench.runner.messages import Message

# With a capacity, which tokens are dropped depends on how the step is cut up.
_DECIDES_DROPS = (
    "ranks", "expert_parallel_degree", "tensor_parallel_degree", "pipeline_parallel_degree",
    "micro_batches", "dual_batch_overlap", "share_prompt", "packing",
)  # fmt: skip


class Job:
    """Raises an InputError for whatever can be found wrong without starting a process."""

    def __init__(self, resolved: Resolved, *, each_pair_once: bool = False) -> None:
        self.resolved, c = resolved, resolved.config
        self.source = find_model(c.model)
        self.resume = checkpoints.Checkpoint.find(c.resume_from_checkpoint) if c.resume_from_checkpoint else None
        then = self.resume.manifest.template_time if self.resume else None
        self.tokenizer = load_tokenizer(self.source.folder, c.chat_template, then)
        self.schedule, self.pairs = plan_steps(c, self.tokenizer, each_pair_once=each_pair_once)
        self.arrays = self.schedule.to_arrays()
        if (largest := int(self.arrays["ids"].max())) >= resolved.architecture.vocab:
            raise refuse("model", c.model, f"its tokenizer gives token {largest}, beyond the vocab_size of its config")
        self.weight_files = self.source.weight_files()
        if self.weight_files:
            WeightFiles(self.weight_files, resolved.architecture).check("num_hidden_layers" in c.model_overrides)
        if self.resume:
            self.schedule = checkpoints.to_resume(self.resume, c, self.origin, self.schedule)
            self.arrays = self.schedule.to_arrays()

    @functools.cached_property
    def origin(self) -> dict[str, Any]:
        return self.source.origin(self.resolved.architecture, self.resolved.config.seed)

    def _hash(self, *names: str) -> str:
        return digest([hashlib.sha256(self.arrays[name].tobytes()).hexdigest() for name in names])

    def mathematics(self) -> dict[str, Any]:
        """What two runs must share for their gradients to be comparable."""
        values, c = self.resolved.values(), self.resolved.config
        names = [name for name, setting in Config.settings().items() if setting.mathematics]
        found = {name: values[name] for name in [*names, *(_DECIDES_DROPS if c.capacity_factor else ())]}
        # Contents stand in for the names of files and folders.
        found |= {"model": self.origin["weights"], "model_overrides": self.origin["shape"]}
        found |= dict.fromkeys(["columns", "chat_template", "eval_data"])
        found["data"] = checkpoints.data_hash(self.schedule, self.schedule.steps)
        found["resume_from_checkpoint"] = self.resume and self.resume.manifest.id
        return found | {"loss source": [row["entry"]["source"] for row in self.resolved.code if row["kind"] == "loss"]}

    def key(self) -> str:
        """Equal for two runs if one can stand for the other."""
        values = self.resolved.values() | {"output_dir": None, "rounds": None}
        here = {name: value for name, value in environment().items() if name != "date"}
        tokens = self._hash(*self.arrays)
        return digest([values, self.mathematics(), self.source.fingerprint(), tokens, self.resolved.code, here])

    def data_summary(self) -> dict[str, Any]:
        train = datasets_of(self.resolved.config)[0]
        cuts = [example.cut for example in self.schedule.examples]
        return {
            "layout": train.layout,
            "pairs": len(train),
            "used": len(cuts),
            "held_out": len(self.schedule.held_out),
            "skipped": len(train.skipped),
            "first_skipped": [f"{origin}: {reason}" for origin, reason in train.skipped[:10]],
            "cut_pairs": int(np.count_nonzero(cuts)),
            "cut_tokens": int(sum(cuts)),
        }

    def notices(self) -> Iterator[str]:
        """What the user should know of the data and of the checkpoint."""
        for name, dataset in zip(("data", "eval_data"), datasets_of(self.resolved.config), strict=False):
            yield from (f"In {name}, {note}." for note in dataset.notes)
            if dataset.skipped:
                where = " of eval_data" * (name == "eval_data")
                yield f"{len(dataset.skipped)} pair(s){where} were skipped, the first at {': '.join(dataset.skipped[0])}."
        if len(held_out := self.schedule.held_out):
            tokens = [tuple(part.tobytes() for part in example[:3]) for example in self.schedule.examples]
            trained = {tokens[index] for index in self.schedule.seen(self.schedule.steps)}
            if leaked := sum(tokens[index] in trained for index in held_out):
                yield (
                    f"{leaked} of the {len(held_out)} held-out pairs were also trained on. A folder or a hub name "
                    "gives its training split, so for eval_data name the test file or split."
                )
        if self.resume and (changed := self.resume.differences(self.resolved.config.model_dump(mode="json"))):
            then = ", ".join(f"{name}={self.resume.manifest.config.get(name)!r}" for name in changed)
            yield f"It resumed from {self.resume.folder}, which was trained with {then}."

    @functools.cached_property
    def _reference_file(self) -> Path:
        c = self.resolved.config
        decided_by = [self.origin, self.source.fingerprint(), self._hash("ids", "lengths"), c.dtype, c.device]
        code = [row for row in self.resolved.code if row["kind"] != "loss"]
        return cache_dir("reference") / f"{digest([decided_by, code, environment()['workbench']])}.safetensors"

    def keep_reference(self, values: Array) -> None:
        with contextlib.suppress(OSError):  # only a cache
            write_atomically(self._reference_file, safetensors.numpy.save({"reference": values}))

    def message(self, task: str, **values: Any) -> Message:
        """The job for the ranks. `task` names a function of training.loop, or of the stock trainer."""
        c, arrays = self.resolved.config, dict(self.arrays)
        if c.precompute_reference:
            with contextlib.suppress(OSError, safetensors.SafetensorError):
                arrays |= safetensors.numpy.load_file(self._reference_file)
        module = "stock" if c.trainer == "paddlenlp" else "loop"
        defaults = {
            "fingerprints": dict.fromkeys(["gradient 1", "gradient 2", "weights 1", "weights 2"], "summary"),
            "resume": self.resume and str(self.resume.folder),
            "weight_files": [str(path) for path in self.weight_files],
            # For the manifests of checkpoints:
            "origin": self.origin,
            "model_config": self.source.config,
            "template_time": self.tokenizer.now.isoformat(),
            "template": self.tokenizer.template,
        }
        return order(f"training.{module}:{task}", self.resolved, defaults | values, arrays)


def order(kind: str, resolved: Resolved, values: dict[str, Any], arrays: dict[str, Array] | None = None) -> Message:
    """A job of any kind: the function to call, and what `Worker` needs to set it up."""
    common = {
        "config": resolved.config.given(),
        "architecture": dataclasses.asdict(resolved.architecture),
        "registered": resolved.code,
        "weight_files": [],
    }
    return Message(kind, common | values, arrays or {})
