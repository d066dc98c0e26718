"""What a forecast takes beside the Config: hardware, lengths and routing."""

import dataclasses
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench import rules
from workbench.catalog.architecture import Architecture
from workbench.catalog.dispatchers import forecastable
from workbench.catalog.families import PRESETS
from workbench.catalog.kernels import KERNEL_OF_TOGGLE
from workbench.config import Config
from workbench.data.inputs import Inputs
from workbench.data.schedule import Order
from workbench.data.tokens import BYTES_PER_TOKEN, Tokenizer, load_tokenizer
from workbench.errors import impossible, refuse
from workbench.forecasting.batches import Pairs
from workbench.forecasting.hardware import Hardware, HardwareLike, load_hardware
from workbench.forecasting.routing import Recorded, Routing, RoutingLike, Skewed, routing_for
from workbench.forecasting.shapes import architecture_of, describe, passed_over
from workbench.forecasting.step import Step
from workbench.forecasting.walk import Walk
from workbench.results.phrases import how_checked
from workbench.results.recordings import placement_for, read_recording
from workbench.results.run import RunRecord
from workbench.rules import Resolved
from workbench.topology.routing import skew_of

MOST_RANKS = 2**14
MOST_PAIRS = 2**20
STEPS = 3
"""Of a data set: those that a timing round replays."""

_DECIDE_LENGTHS = (
    "model", "data", "eval_data", "columns", "chat_template", "max_seq_len", "max_prompt_len",
    "shuffle", "seed", "split_seed", "pairs_per_step", "max_steps", "num_train_epochs",
)  # fmt: skip


def filling(c: Config) -> list[int]:
    """The tokens of a prompt and two replies that fill `max_seq_len`."""
    prompt = c.max_prompt_len or c.max_seq_len // 2
    reply = (c.max_seq_len - prompt) // 2
    return [prompt, reply, reply]


def arguments_of(run: RunRecord) -> dict[str, Any]:
    """A forecast's scenario, with the profile as it was then: its file may since have changed or gone."""
    return run.forecast["arguments"] | {"hardware": Hardware(**run.forecast["profile"])}


class StepsOfPairs(NamedTuple):
    steps: list[Pairs]
    source: str  # where their lengths come from, in words


def _checked_lengths(lengths: Sequence[int]) -> list[int]:
    if np.shape(lengths) != (3,) or not all(isinstance(n, numbers.Integral) and 0 < n <= 2**22 for n in lengths):
        raise refuse("lengths", lengths, "give the tokens of a prompt, a chosen and a rejected reply: (512, 256, 256)")
    return [int(n) for n in lengths]


def _equal_pairs(c: Config, lengths: list[int], remark: str = "") -> StepsOfPairs:
    source = "{} + {} + {} tokens a pair".format(*lengths) + remark
    return StepsOfPairs([Pairs(np.tile(lengths, (c.pairs_per_step, 1)))], source)


def _pairs_of_data(c: Config, tokenizer: Tokenizer, per_token: int) -> list[Pairs]:
    """The first steps. `per_token` of this tokenizer's tokens stand for one of the model's."""
    inputs = Inputs()
    is_long = Order.drawn(c, len(inputs.split(c).trained)) >= STEPS * c.pairs_per_step
    shortened = {
        "max_seq_len": c.max_seq_len * per_token,
        "max_prompt_len": (c.max_prompt_len or 1) * per_token,
        "max_steps": STEPS if is_long else c.max_steps,
    }
    (schedule, _), _ = inputs.steps(c.model_copy(update=shortened), tokenizer)
    lengths = np.maximum(np.array([example.lengths for example in schedule.examples]) // per_token, 1)
    context = np.array([sum(map(len, example.context)) for example in schedule.examples]) // per_token
    steps = map(schedule.step, range(1, min(schedule.steps, STEPS) + 1))
    return [Pairs(lengths[step], context[step]) for step in steps]


class Scenario:
    def __init__(
        self, hardware: HardwareLike, lengths: Sequence[int] | None = None, routing: RoutingLike = "uniform"
    ) -> None:
        self.hardware = load_hardware(hardware)
        self.lengths = None if lengths is None else _checked_lengths(lengths)
        self._hardware_as_given = hardware.name if isinstance(hardware, Hardware) else str(hardware)
        self._routing_as_given = routing
        self._routings: dict[str, Routing] = {}  # by model
        self._pairs: dict[str, StepsOfPairs] = {}  # by the settings that decide them
        self._read_recording = functools.cache(read_recording)

    def resolve(self, given: Config) -> Resolved:
        """The engine's own rules, on the profile's device and nodes."""
        self._refuse_unmodelled(given)
        # Here links and nodes describe a cluster, so the rules for emulating them do not apply.
        nodes = {"ranks_per_node": given.ranks_per_node, "link": given.link, "intra_node_link": given.intra_node_link}
        bare = given.replace(device=self.hardware.device, **dict.fromkeys(nodes))
        found = rules.resolve(bare, architecture_of(given))
        if given.ranks == 1:
            return dataclasses.replace(found, given=given)

        # With hosts or a link, a node is what it would be in a run.
        default = found.config.ranks_per_node if given.hosts or given.link else self.hardware.devices_per_node
        nodes["ranks_per_node"] = per_node = given.ranks_per_node or min(default or 1, given.ranks)
        unused = {field: why for field, why in found.unused.items() if field not in nodes}
        if per_node == 1:
            unused["intra_node_link"] = "ranks_per_node is 1"
        if per_node == given.ranks:
            unused["link"] = "all ranks are in one node; see intra_node_link"
        config = found.config.model_copy(update={field: None if field in unused else nodes[field] for field in nodes})
        return dataclasses.replace(found, given=given, config=config, unused=unused)

    def _refuse_unmodelled(self, given: Config) -> None:
        hardware = self.hardware
        named = given.model_fields_set
        if "device" in named and given.device != hardware.device:
            problem = f"the profile {hardware.name} is of a {hardware.device}; leave it out"
            raise impossible("device", given.device, problem)
        if given.trainer != "native":
            raise impossible("trainer", given.trainer, "only the native trainer has a cost model")
        if given.dispatch not in forecastable():
            problem = "has no cost model; register it with traffic=, as docs/extending.md shows"
            raise impossible("dispatch", given.dispatch, problem)
        if given.ranks > MOST_RANKS:
            raise impossible("ranks", given.ranks, f"a forecast takes at most {MOST_RANKS}")
        if given.ranks * given.micro_batches > 4 * MOST_PAIRS:
            raise impossible("micro_batches", given.micro_batches, f"is too many to forecast on {given.ranks} ranks")
        if self.lengths and "data" in named:
            raise refuse("lengths", self.lengths, "would leave data unread; give one of the two")
        if self.lengths and "max_seq_len" in named and sum(self.lengths) > given.max_seq_len:
            raise impossible("lengths", self.lengths, f"add up to more than max_seq_len {given.max_seq_len}")

    def arguments(self) -> dict[str, Any]:
        """As JSON, for making the forecast again."""
        routing = "recorded" if isinstance(self._routing_as_given, RunRecord) else self._routing_as_given
        return {"hardware": self._hardware_as_given, "lengths": self.lengths, "routing": routing}

    def routing(self, model: Architecture, forced: float | str | None = None) -> Routing:
        """`forced` is the Config's `forced_routing`, which gives way only to a recording of that."""
        given = self._routing_as_given
        if forced and isinstance(given, RunRecord) and given.config.get("forced_routing") == forced:
            return self.routing(model)
        if forced:
            if given != "uniform" and not isinstance(given, RunRecord):  # a run may only be the forecast's base
                raise refuse("routing", given, f"would be ignored, because forced_routing is {forced}. Leave it out")
            return Skewed(skew_of(forced), dataclasses.replace(model, expert_groups=1, top_groups=1))
        if (key := repr(model)) not in self._routings:
            self._routings[key] = routing_for(self._routing_as_given, model)
        return self._routings[key]

    def pairs(self, resolved: Resolved) -> StepsOfPairs:
        """Those of the steps to forecast."""
        c = resolved.config
        has_data = "data" in resolved.given.model_fields_set
        if (key := repr([has_data, *(getattr(c, name) for name in _DECIDE_LENGTHS)])) not in self._pairs:
            self._pairs[key] = self._find_pairs(c, has_data)
        return self._pairs[key]

    def _find_pairs(self, c: Config, has_data: bool) -> StepsOfPairs:
        if self.lengths:
            return _equal_pairs(c, self.lengths)
        _, folder = describe(c.model)
        if c.model in PRESETS or (folder and (folder / "tokenizer.json").is_file()):
            return StepsOfPairs(_pairs_of_data(c, load_tokenizer(folder, c.chat_template), 1), "the data's first steps")
        if has_data:
            steps = _pairs_of_data(c, load_tokenizer(None, c.chat_template), BYTES_PER_TOKEN)
            return StepsOfPairs(steps, f"the data's first steps, at an assumed {BYTES_PER_TOKEN} bytes a token")
        return _equal_pairs(c, filling(c), ", which fills max_seq_len")

    def steps(self, resolved: Resolved) -> Iterator[Step]:
        return map(Step, self.walks(resolved))

    def walks(self, resolved: Resolved, *, sampled: bool = False, **changes: Any) -> Iterator[Walk]:
        """`changes` are made to the effective values, unchecked: the search makes thousands.

        Those that are `sampled` have only a `Ranks.sample`, so their totals over ranks mean nothing.
        """
        c = resolved.config.model_copy(update=changes)
        model = resolved.architecture
        routing = self.routing(model, c.forced_routing)
        placement = None
        if c.expert_placement != "contiguous":
            placement = placement_for(c, model, self._read_recording(c.expert_placement))
        for number, pairs in enumerate(self.pairs(resolved).steps, 1):
            yield Walk(c, model, self.hardware, pairs, routing, number, placement, sampled=sampled)

    def cautions(self, resolved: Resolved) -> Iterator[str]:
        """What limits a forecast of this configuration, or looks like a mistake in it."""
        c = resolved.config
        hardware = self.hardware
        data_ranks = resolved.grid.data
        if hardware.device == "gpu":
            yield how_checked(hardware.spread_for(resolved.architecture))
            if hardware.spread and not hardware.rates_for(c.dtype, threads=1).shapes:
                yield f"Those runs were in bfloat16. The rates of {c.dtype} products are assumed from a datasheet."
            if "dtype" not in resolved.given.model_fields_set:
                yield "dtype is float32, the default. GPUs are usually trained with dtype='bfloat16'."
        elif str(c.threads) not in hardware.rates:
            yield f"The profile is of {' and '.join(hardware.rates)} threads a rank, not {c.threads}."
        if hardware.device == "cpu" and c.dtype == "bfloat16":
            yield "A CPU's products are forecast at its float32 rate. With bfloat16 instructions they are faster."
        if keys := passed_over(c):
            yield (
                f"The model's {' and '.join(keys)} cannot be run, and is not modelled: this is a plain "
                f"{resolved.architecture.family} of its shape, with weights in {c.dtype}."
            )
        yield from rules.hop_notices(c)
        is_recorded = isinstance(self.routing(resolved.architecture, c.forced_routing), Recorded)
        if c.forced_routing and isinstance(self._routing_as_given, RunRecord) and not is_recorded:
            yield "forced_routing takes the place of the recorded routing."
        if c.expert_placement != "contiguous" and not (is_recorded or c.forced_routing):
            yield "The placement is forecast on another routing than it was made for, since routing is no recorded run."
        if c.pairs_per_step < data_ranks:
            yield f"pairs_per_step is {c.pairs_per_step}, so some of the {data_ranks} data ranks have no pair."
        if any(isinstance(getattr(c, toggle), str) for toggle in KERNEL_OF_TOGGLE):
            yield "A registered kernel is forecast as the fused one that it replaces."
