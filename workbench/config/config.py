"""One frozen, validated Config. It checks each value and the rank arithmetic; `rules` checks it against a model."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, Self, get_args

import pydantic

from workbench.catalog.dispatchers import DISPATCHERS
from workbench.catalog.kernels import KERNEL_OF_TOGGLE, KERNELS
from workbench.catalog.losses import LOSSES
from workbench.config.fields import LATENT_PROJECTIONS, PROJECTIONS, AllFields
from workbench.config.records import store_records, store_routing
from workbench.config.settings import Setting
from workbench.errors import ConfigError, impossible, refuse, suggest
from workbench.topology import link as links

MAPPINGS = ("model_overrides", "columns")
LISTS = ("lora_target_modules", "hosts", "loss_weights")
OVERLAP_NAMES = ("overlap", "dual_batch_overlap")
"""Two names for one choice."""

_LOSS_ALIASES = {"dpo": "sigmoid"}
# What people who come from other trainers write, and no likeness of spelling would lead from.
_KNOWN_ELSEWHERE = {
    "lr": "learning_rate", "batch_size": "pairs_per_step", "per_device_train_batch_size": "pairs_per_step",
    "gradient_accumulation_steps": "micro_batches", "gradient_checkpointing": "recompute", "max_length": "max_seq_len",
    "max_seq_length": "max_seq_len", "max_prompt_length": "max_prompt_len", "cutoff_len": "max_seq_len",
    "warmup_ratio": "warmup_steps", "num_epochs": "num_train_epochs", "steps": "max_steps", "loss": "loss_type",
    "model_name": "model", "dataset": "data", "dataset_name": "data", "train_dataset_path": "data",
    "eval_dataset": "eval_data", "use_peft": "lora", "use_lora": "lora", "lora_r": "lora_rank", "bf16": "dtype",
    "world_size": "ranks", "model_path": "model", "train_data": "data", "tensor_parallel": "tensor_parallel_degree",
    "tensor_model_parallel_size": "tensor_parallel_degree", "pipeline_model_parallel_size": "pipeline_parallel_degree",
    "expert_model_parallel_size": "expert_parallel_degree", "virtual_pipeline_model_parallel_size": "virtual_pp_degree",
}  # fmt: skip


class Config(AllFields):
    """The settings of one run. See docs/config.md, or `Config.settings()`."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**_nest(values))
        except pydantic.ValidationError as error:
            raise _explain(error, values) from None

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        return _SETTINGS

    @classmethod
    def choices(cls, name: str) -> list[Any] | None:
        """The values to offer for a field, or None if it takes free text or numbers."""
        if offered := _SETTINGS[name].choices:
            return list(offered())
        annotation = cls.model_fields[name].annotation
        if annotation in (bool, bool | None):
            return [False, True]
        options = [value for part in (annotation, *get_args(annotation)) for value in get_args(part)]
        return [value for value in options if isinstance(value, str)] or None

    def given(self) -> dict[str, Any]:
        """The values that were set explicitly, as JSON."""
        return self.model_dump(mode="json", exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with changes. `model_overrides.key` reaches into the model; None takes a value back."""
        return type(self)(**overlaid(self.given(), changes))

    @property
    def number_bytes(self) -> int:
        """Of a weight that the model computes with, and of an activation that travels."""
        return 4 if self.dtype == "float32" else 2

    @property
    def sharding_stage(self) -> int:
        return 0 if self.sharding == "none" else int(self.sharding.removeprefix("stage"))

    @property
    def losses(self) -> tuple[str, ...]:
        return (self.loss_type,) if isinstance(self.loss_type, str) else self.loss_type

    @property
    def ranks_per_host(self) -> int:
        return max(1, self.ranks // len(self.hosts)) if self.hosts else self.ranks

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{key}={value!r}' for key, value in self.given().items())})"

    __str__ = __repr__

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _plain(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        """Takes values as people write them: paths, NumPy scalars, any case, one item for a list."""
        name = info.field_name or ""
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if getattr(value, "shape", None) == ():
            value = value.item()
        if isinstance(value, bool) and (not cls.choices(name) or name == "forced_routing"):
            raise ValueError("takes no true or false")
        if name == "loss_type":
            return _loss_names(value)
        if isinstance(value, str):
            if name in LISTS:
                return value.replace(",", " ").split()
            known = {str(choice).lower(): choice for choice in cls.choices(name) or ()}
            return known.get(value.strip().lower(), value)
        return value

    @pydantic.field_validator("data", "eval_data", mode="before")
    @classmethod
    def _records(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, str | int | float | os.PathLike):
            return value
        return store_records(value)

    @pydantic.field_validator("expert_placement", mode="before")
    @classmethod
    def _recording(cls, value: Any) -> Any:
        return value if isinstance(value, str | os.PathLike) else store_routing(value)

    @pydantic.field_validator("forced_routing")
    @classmethod
    def _skew(cls, value: float | str) -> float | str:
        if isinstance(value, float) and value < 1:
            raise ValueError("no expert is the busiest with less than the mean load")
        return "uniform" if value == 1 else value

    @pydantic.field_validator("eval_data")
    @classmethod
    def _share(cls, value: float | str) -> float | str:
        if isinstance(value, str) and value.replace(".", "", 1).isdecimal():
            value = float(value)
        if isinstance(value, float) and not 0 < value < 1:
            raise ValueError("a share to hold out lies between 0 and 1")
        return value

    @pydantic.field_validator("link", "intra_node_link", mode="before")
    @classmethod
    def _link(cls, value: Any) -> str:
        return links.link_name(value)

    @pydantic.model_validator(mode="after")
    def _check_names(self) -> Self:
        named: list[tuple[str, Any, Any]] = [("loss_type", name, LOSSES) for name in self.losses]
        named += [("lora_target_modules", name, PROJECTIONS + LATENT_PROJECTIONS) for name in self.lora_target_modules]
        named += [("dispatch", self.dispatch, DISPATCHERS)]
        named += [(toggle, getattr(self, toggle) or False, self.choices(toggle)) for toggle in KERNEL_OF_TOGGLE]
        for field, value, known in named:
            if value not in known:
                raise refuse(field, value, f"is unknown. {suggest(value, map(str, known))}")
        of_the_study = [name for name, setting in _SETTINGS.items() if setting.whole_study]
        for field in ("loss_type", "lora_target_modules", "hosts", "expert_placement", *of_the_study):
            value = getattr(self, field)
            if value == () or (isinstance(value, str) and not value.strip()):
                raise refuse(field, value, "is empty; name one, or leave the setting out")
        return self

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.loss_weights is not None and len(self.loss_weights) != len(self.losses):
            raise impossible("loss_weights", self.loss_weights, f"needs one weight for each of {self.losses}")
        tensor = self.tensor_parallel_degree
        pipeline = self.pipeline_parallel_degree
        if self.ranks % (tensor * pipeline):
            problem = f"is not a multiple of tensor_parallel_degree {tensor} × pipeline_parallel_degree {pipeline}"
            unit = math.lcm(tensor * pipeline, (self.expert_parallel_degree or 1) * pipeline, self.ranks_per_node or 1)
            advice = f"use {unit} if the model's key-value heads and layers can be split so, or leave out the degrees"
            raise impossible("ranks", self.ranks, f"{problem}; {advice}")
        stage = self.ranks // pipeline
        if stage % (self.expert_parallel_degree or 1):
            problem = f"must divide the {stage} ranks of a stage"
            raise impossible("expert_parallel_degree", self.expert_parallel_degree, problem)
        if self.ranks % (self.ranks_per_node or 1):
            raise impossible("ranks_per_node", self.ranks_per_node, f"must divide the {self.ranks} ranks")
        return self


_SETTINGS = {
    name: next(item for item in field.metadata if isinstance(item, Setting))
    for name, field in Config.model_fields.items()
}


def _loss_names(value: Any) -> Any:
    """One name, or several in a list or joined by commas or `+`, as the catalog spells them."""
    if isinstance(value, list | tuple):
        return [_loss_names(name) for name in value]
    if not isinstance(value, str):
        return value
    if len(several := re.findall(r"[^,+\s]+", value)) > 1:
        return _loss_names(several)
    spellings = _LOSS_ALIASES | {name.lower(): name for name in LOSSES}  # a registered loss keeps its name
    return spellings.get(value.strip().lower(), value)


def _suggest_setting(key: str) -> str:
    if key in ("axes", "vary"):
        return "Give the axes to wb.ablate or wb.Workbench, as vary={'ranks': [1, 2]}."
    if key in _KNOWN_ELSEWHERE:
        return f"Did you mean {_KNOWN_ELSEWHERE[key]!r}?"
    return suggest(key, _SETTINGS, otherwise="See docs/config.md.")


def check_setting_name(key: str, value: Any) -> None:
    """Refuses a name that is neither a setting's nor that of an item in a mapping."""
    field, _, inner = key.partition(".")
    if field not in _SETTINGS or (inner and field not in MAPPINGS):
        raise refuse(key, value, f"is not a setting. {_suggest_setting(key)}")


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drops what is None, and moves `field.key` into the field's mapping."""
    nested = {key: value for key, value in values.items() if "." not in key and value is not None}
    for key, value in values.items():
        check_setting_name(key, value)
        field, _, inner = key.partition(".")
        if inner and isinstance(nested.get(field, {}), Mapping):
            nested[field] = {**nested.get(field, {}), inner: value}
            if value is None:
                del nested[field][inner]
    return nested


def _explain(error: pydantic.ValidationError, values: Mapping[str, Any]) -> ConfigError:
    """The first of pydantic's complaints, with the value as it was given and the setting's help."""
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return cause
    field = str(first["loc"][0])
    problem = str(cause or first["msg"][0].lower() + first["msg"][1:])
    value = values.get(field, first["input"])
    if first["type"] == "literal_error":  # pydantic would also list the values that are known only to be refused
        return refuse(field, value, f"is unknown. {suggest(str(value), Config.choices(field) or ())}")
    return refuse(field, value if len(repr(value)) < 200 else "…", f"{problem}. ({_SETTINGS[field].help})")


def overlaid(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with changes on top. A value under either of a choice's names replaces both."""
    outdated = OVERLAP_NAMES if any(changes.get(name) is not None for name in OVERLAP_NAMES) else ()
    return {name: value for name, value in values.items() if name in changes or name not in outdated} | dict(changes)


def kernel_choice(config: Config, kernel: str) -> bool | str | None:
    """Whether an operation is fused, or the name of the user's kernel for it. None if its toggle has no value."""
    if leader := KERNELS[kernel].follows:
        return kernel_choice(config, leader) is True
    toggle = KERNELS[kernel].toggle
    return getattr(config, toggle.name) if toggle else None
