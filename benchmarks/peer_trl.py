"""TRL's side of step_against_peers.py. Runs in the peers' environment, and prints one line of JSON."""

import contextlib
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import DPOConfig, DPOTrainer

name, data, dtype = sys.argv[1:]
seconds: list[float] = []


class Clock(TrainerCallback):
    def on_step_begin(self, *_: object, **__: object) -> None:
        seconds.append(-time.perf_counter())

    def on_step_end(self, *_: object, **__: object) -> None:
        seconds[-1] += time.perf_counter()


class InFileOrder(DPOTrainer):
    def _get_train_sampler(self, *_: object) -> object:
        return torch.utils.data.SequentialSampler(self.train_dataset)


class WidenedProducts(TorchDispatchMode):
    """Without bfloat16 instructions torch's products would take an hour. These give the same sums, in float32."""

    def __torch_dispatch__(self, operator: Any, _types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if operator.overloadpacket not in (aten.mm, aten.bmm, aten.addmm) or args[0].dtype != torch.bfloat16:
            return operator(*args, **kwargs or {})
        return operator(*(x.float() for x in args), **kwargs or {}).bfloat16()


aten = torch.ops.aten
widens = dtype == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
with tempfile.TemporaryDirectory() as folder:
    settings = DPOConfig(
        output_dir=folder, use_cpu=True, bf16=dtype == "bfloat16", gradient_checkpointing=False,
        per_device_train_batch_size=4,
        max_steps=8, learning_rate=1e-5, lr_scheduler_type="constant", weight_decay=0.0, max_grad_norm=1.0, beta=0.1,
        logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    policy, reference = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for _ in range(2))
    trainer = InFileOrder(
        policy,
        reference,
        args=settings,
        train_dataset=Dataset.from_list([json.loads(line) for line in Path(data).read_bytes().splitlines()]),
        # AutoTokenizer would drop this model's digit splitter, and so change the tokens.
        processing_class=PreTrainedTokenizerFast.from_pretrained(name),
        callbacks=[Clock()],
    )
    with WidenedProducts() if widens else contextlib.nullcontext():
        trainer.train()
logged = {key: [entry[key] for entry in trainer.state.log_history if "loss" in entry] for key in ("loss", "grad_norm")}
logged["note"] = "Its products were widened for it, so its time says nothing." if widens else ""
print(json.dumps(logged | {"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))
