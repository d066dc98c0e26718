"""What a forecast takes beside the Config: hardware, lengths and routing."""

import dataclasses
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench import rules
from workbench.config import KERNELS, Config
from workbench.data.schedule import plan_steps
from workbench.data.tokens import load_tokenizer
from workbench.errors import impossible, refuse
from workbench.forecasting import traffic
from workbench.forecasting.batches import Pairs
from workbench.forecasting.hardware import Hardware, HardwareLike, load_hardware
from workbench.forecasting.parts import Walk
from workbench.forecasting.routing import Recorded, RoutingLike, Skewed, routing_for
from workbench.forecasting.shapes import architecture_of, describe
from workbench.forecasting.step import Step
from workbench.model.architecture import Architecture
from workbench.model.source import PRESETS
from workbench.results.phrases import UNCHECKED
from workbench.results.run import Run
from workbench.rules import Resolved

MOST_RANKS, MOST_PAIRS = 2**14, 2**20
STEPS = 3
"""Of a data set: those that a timing round replays."""
BYTES_PER_TOKEN = 4
"""Assumed where a model comes without a tokenizer."""

_DECIDE_LENGTHS = (
    "model", "data", "eval_data", "columns", "chat_template", "max_seq_len", "max_prompt_len",
    "shuffle", "seed", "pairs_per_step", "max_steps", "num_train_epochs",
)  # fmt: skip


def filling(c: Config) -> list[int]:
    """The tokens of a prompt and two replies that fill `max_seq_len`."""
    prompt = c.max_prompt_len or c.max_seq_len // 2
    return [prompt, *[(c.max_seq_len - prompt) // 2] * 2]


def arguments_of(run: Run) -> dict[str, Any]:
    """A forecast's scenario, with the profile as it was then: its file may since have changed or gone."""
    return run.forecast["arguments"] | {"hardware": Hardware(**run.forecast["profile"])}


class Scenario:
    def __init__(
        self, hardware: HardwareLike, lengths: Sequence[int] | None = None, routing: RoutingLike = "uniform"
    ) -> None:
        self.hardware = load_hardware(hardware)
        self._named = hardware.name if isinstance(hardware, Hardware) else str(hardware)
        if lengths is not None and not (
            np.shape(lengths) == (3,) and all(isinstance(n, numbers.Integral) and 0 < n <= 2**22 for n in lengths)
        ):
            raise refuse(
                "lengths", lengths, "give the tokens of a prompt, a chosen and a rejected reply: (512, 256, 256)"
            )
        self.lengths, self._routing = None if lengths is None else [int(n) for n in lengths], routing
        self._known: dict[str, Any] = {}

    def resolve(self, given: Config) -> Resolved:
        """The engine's own rules, on the profile's device and nodes."""
        hardware, named = self.hardware, given.model_fields_set
        if "device" in named and given.device != hardware.device:
            raise impossible(
                "device", given.device, f"the profile {hardware.name} is of a {hardware.device}; leave it out"
            )
        if given.trainer != "native":
            raise impossible("trainer", given.trainer, "only the native trainer has a cost model")
        if given.dispatch not in traffic.DISPATCHERS:
            raise impossible("dispatch", given.dispatch, f"only {', '.join(traffic.DISPATCHERS)} have a cost model")
        for field, most in (("ranks", MOST_RANKS), ("pairs_per_step", MOST_PAIRS)):
            if getattr(given, field) > most:
                raise impossible(field, getattr(given, field), f"a forecast takes at most {most}")
        if given.ranks * given.micro_batches > 4 * MOST_PAIRS:
            raise impossible("micro_batches", given.micro_batches, f"is too many to forecast on {given.ranks} ranks")
        if self.lengths and "data" in named:
            raise refuse("lengths", self.lengths, "would leave data unread; give one of the two")
        if self.lengths and "max_seq_len" in named and sum(self.lengths) > given.max_seq_len:
            raise impossible("lengths", self.lengths, f"add up to more than max_seq_len {given.max_seq_len}")

        # Here links and nodes describe a cluster, so the rules for emulating them do not apply.
        nodes = {"ranks_per_node": given.ranks_per_node, "link": given.link, "intra_node_link": given.intra_node_link}
        found = rules.resolve(given.replace(device=hardware.device, **dict.fromkeys(nodes)), architecture_of(given))
        if given.ranks == 1:
            return dataclasses.replace(found, given=given)
        # With hosts or a link, a node is what it would be in a run.
        per_host = found.config.ranks_per_node if given.hosts or given.link else hardware.devices_per_node
        nodes["ranks_per_node"] = per_node = given.ranks_per_node or min(per_host or 1, given.ranks)
        unused = {field: why for field, why in found.unused.items() if field not in nodes}
        if per_node == 1:
            unused["intra_node_link"] = "ranks_per_node is 1"
        if per_node == given.ranks:
            unused["link"] = "all ranks are in one node; see intra_node_link"
        config = found.config.model_copy(update={field: None if field in unused else nodes[field] for field in nodes})
        return dataclasses.replace(found, given=given, config=config, unused=unused)

    def arguments(self) -> dict[str, Any]:
        """As JSON, for making the forecast again."""
        routing = "recorded" if isinstance(self._routing, Run) else self._routing
        return {"hardware": self._named, "lengths": self.lengths, "routing": routing}

    def routing(self, model: Architecture) -> Skewed | Recorded:
        if (key := repr(model)) not in self._known:
            self._known[key] = routing_for(self._routing, model)
        return self._known[key]

    def pairs(self, resolved: Resolved) -> tuple[list[Pairs], str]:
        """Those of the steps to forecast, and where their lengths come from."""
        c, has_data = resolved.config, "data" in resolved.given.model_fields_set
        if (key := repr([has_data, *(getattr(c, name) for name in _DECIDE_LENGTHS)])) not in self._known:
            self._known[key] = self._pairs(c, has_data)
        return self._known[key]

    def _pairs(self, c: Config, has_data: bool) -> tuple[list[Pairs], str]:
        folder, prompt = describe(c.model)[1], c.max_prompt_len or 1
        tokenizes = c.model in PRESETS or bool(folder and (folder / "tokenizer.json").is_file())
        if self.lengths or not (tokenizes or has_data):
            lengths = self.lengths or filling(c)
            source = "{} + {} + {} tokens a pair".format(*lengths) + (
                "" if self.lengths else ", which fills max_seq_len"
            )
            return [Pairs(np.tile(lengths, (c.pairs_per_step, 1)))], source
        scale = 1 if tokenizes else BYTES_PER_TOKEN
        limits = {"max_seq_len": c.max_seq_len * scale, "max_prompt_len": prompt * scale}
        short = c.model_copy(update=limits | {"max_steps": c.max_steps and min(c.max_steps, STEPS)})
        schedule, _ = plan_steps(short, load_tokenizer(folder if tokenizes else None, c.chat_template))
        sizes = np.maximum(np.array([[len(part) for part in example[:3]] for example in schedule.examples]) // scale, 1)
        steps = [Pairs(sizes[schedule.step(n + 1)]) for n in range(min(schedule.steps, STEPS))]
        return steps, "the data's first steps" + ("" if tokenizes else f", at an assumed {scale} bytes a token")

    def steps(self, resolved: Resolved, **changes: Any) -> Iterator[Step]:
        """`changes` are made to the effective values, unchecked: the search makes thousands."""
        c, model = resolved.config.model_copy(update=changes), resolved.architecture
        for number, pairs in enumerate(self.pairs(resolved)[0], 1):
            yield Step(Walk(c, model, pairs, self.routing(model), number), self.hardware)

    def cautions(self, resolved: Resolved) -> Iterator[str]:
        c, hardware, groups = resolved.config, self.hardware, resolved.grid.data
        if hardware.device == "gpu":
            yield UNCHECKED
            if "dtype" not in resolved.given.model_fields_set:
                yield "dtype is float32, the default. GPUs are usually trained with dtype='bfloat16'."
        elif str(c.threads) not in hardware.rates:
            yield f"The profile is of {' and '.join(hardware.rates)} threads a rank, not {c.threads}."
        if c.pairs_per_step < groups:
            yield f"pairs_per_step is {c.pairs_per_step}, so some of the {groups} data ranks have no pair."
        if any(isinstance(getattr(c, toggle), str) for toggle in KERNELS):
            yield "A registered kernel is forecast as the fused one that it replaces."
