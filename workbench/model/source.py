"""Finds a model's files: a preset, a folder, or a name on the Hugging Face hub."""

import dataclasses
import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from workbench.errors import refuse
from workbench.files import digest

_TINY = {
    "vocab_size": 260,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny-dense": {**_TINY, "model_type": "llama"},
    "tiny-moe": {
        **_TINY,
        "model_type": "qwen2_moe",
        "num_experts": 24,
        "num_experts_per_tok": 2,
        "norm_topk_prob": False,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 128,
    },
}

_DESCRIPTION = ["*.json", "*.jinja"]
_WEIGHTS = ["model*.safetensors"]


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    config: dict[str, Any]  # its config.json
    folder: Path | None  # None for a preset, whose weights are drawn from the seed

    def weight_files(self) -> list[Path]:
        """Downloads them if need be. Empty for a preset."""
        if self.folder is None:
            return []
        folder = self.folder if Path(self.name).expanduser().is_dir() else _download(self.name, True)
        for pattern in ("model.safetensors", "model-*.safetensors", "model_state*.pdparams"):
            if found := sorted(folder.glob(pattern)):
                return found
        raise refuse("model", self.name, "has no model.safetensors, shards of it, or model_state.pdparams")

    def sample(self) -> str:
        """Tells one model's weights from another's wherever they lie, from blocks spread over the files."""
        state = hashlib.sha256()
        for path in self.weight_files():
            with path.open("rb") as file:
                for place in range(64):
                    file.seek(path.stat().st_size * place // 64)
                    state.update(file.read(4096))
        return state.hexdigest()[:16]

    def fingerprint(self) -> str:
        """Changes when the description or the weights do."""
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in self.weight_files()]
        return digest([self.config, stamps])


@functools.cache
def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not weights:
        disable_progress_bars("huggingface_hub.snapshot_download")
    try:
        patterns = _DESCRIPTION + _WEIGHTS * weights
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client raises many kinds, of both its own and its HTTP library's
        reason = str(error).strip().splitlines()[0]
        raise refuse("model", name, f"is not a folder here, and the hub did not give it: {reason}") from error


def find_model(name: str) -> Source:
    """Reads the model's description. Weights are not fetched until they are asked for."""
    if name in PRESETS:
        return Source(name, PRESETS[name], None)
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            problem = f"is not a preset ({', '.join(PRESETS)}), a folder, or a hub name such as owner/model"
            raise refuse("model", name, problem)
        folder = _download(name, False)
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise refuse("model", name, f"has no readable config.json ({error})") from error
    if not isinstance(config, dict):
        raise refuse("model", name, "its config.json is not a JSON object")
    return Source(name, config, folder.resolve())
