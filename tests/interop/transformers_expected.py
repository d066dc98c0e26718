"""Runs transformers, which cannot share the project's environment. With torch, transformers and peft:

python tests/interop/transformers_expected.py                  rewrites transformers_expected.json
python tests/interop/transformers_expected.py TEXT FOLDER...   scores exported folders, as JSON
"""

import json
import sys
import tempfile
from pathlib import Path

import safetensors.numpy
import torch
import transformers
from seeded import CASES, SEQUENCES, summary, weight
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def logps(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply]


def stored(model, folder):
    """The tensors under the names that transformers gives them in a file."""
    model.save_pretrained(folder)
    return safetensors.numpy.load_file(f"{folder}/model.safetensors")


def expected(config):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        random = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
        seeded = {key: weight(key, tensor.shape) for key, tensor in stored(random, folder).items()}
        safetensors.numpy.save_file(seeded, f"{folder}/model.safetensors", {"format": "pt"})
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
        scores = [(logps(model, prompt, reply), sign) for prompt, reply, sign in SEQUENCES]
        sum(values.sum() * sign for values, sign in scores).backward()
        for parameter in model.parameters():
            parameter.data = parameter.grad
        gradients = [summary(key, values) for key, values in sorted(stored(model, other).items())]
    return {
        "logps": [round(value, 6) for values, _ in scores for value in values.tolist()],
        "gradients": [[float(f"{value:.7g}") for value in row] for row in gradients],
    }


def score(folder, text):
    """The summed log-probability of a reply, on the folder's own tokenizer and chat template."""
    if (Path(folder) / "adapter_config.json").exists():
        from peft import PeftConfig, PeftModel

        base = PeftConfig.from_pretrained(folder).base_model_name_or_path
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), folder)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # For qwen2, AutoTokenizer takes Qwen's own class whatever the files say, and these are not Qwen's tokens.
    kind = transformers.PreTrainedTokenizerFast if model.config.model_type == "qwen2" else AutoTokenizer
    tokenizer, pair = kind.from_pretrained(folder), json.loads(text)
    turns = [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair["chosen"]}]
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
    return logps(model, prompt, tokenizer.apply_chat_template(turns)["input_ids"][len(prompt) :]).sum().item()


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps([score(folder, sys.argv[1]) for folder in sys.argv[2:]]))
    else:
        found = {"versions": {"transformers": transformers.__version__, "torch": torch.__version__}}
        found |= {name: expected(config) for name, config in CASES.items()}
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(values)}" for name, values in found.items())
        Path(__file__).with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")
