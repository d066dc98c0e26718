"""Chooses the implementation of each kernel for a run."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from workbench import registry
from workbench.config import KERNELS, Config


@dataclasses.dataclass
class Ops:
    """The kernels as attributes, named after their modules in `workbench_kernels`."""

    functions: dict[str, Callable[..., Any]]
    join_qkv: bool = False
    join_ffn: bool = False
    responses_only: bool = False  # skip the last dense MLP for tokens that predict nothing
    implementations: dict[str, str] = dataclasses.field(default_factory=dict)  # toggle -> what it got

    def __getattr__(self, name: str) -> Callable[..., Any]:
        try:
            return self.__dict__["functions"][name]
        except KeyError:
            raise AttributeError(name) from None


def select(c: Config) -> Ops:
    """For a Config that has been through the rules."""
    ops = Ops({}, bool(c.fuse_attention_qkv), bool(c.fuse_attention_ffn), bool(c.use_fused_head_and_loss_fn))
    for toggle, name in KERNELS.items():
        choice, module = getattr(c, toggle), importlib.import_module(f"workbench_kernels.{name}")
        if isinstance(choice, str):
            function, got = registry.USER_KERNELS[choice].load(), f"registered: {choice}"
        elif not choice:
            function, got = module.plain, "plain Paddle"
        elif c.device == "gpu":
            function, got = importlib.import_module("workbench_kernels.gpu").KERNELS[name]
        else:
            blas = f" and {module._blas.name()}" if hasattr(module, "_blas") else ""
            function, got = module.fused, f"fused: Numba{blas}"
        ops.functions[name] = function
        if choice is not None:
            ops.implementations[toggle] = got
    for toggle in ("fuse_attention_qkv", "fuse_attention_ffn"):
        ops.implementations[toggle] = "one product" if getattr(c, toggle) else "separate products"
    return ops
