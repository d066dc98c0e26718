"""What passes between the notebook and a rank: jobs one way, and events the other.

Every rank gets the same job, and all answer with the same kinds of event in the same order. `wire` turns them
into bytes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from workbench.arrays import Array
from workbench.catalog.architecture import Architecture
from workbench.catalog.user_code import UserCode
from workbench.data.schedule import Schedule
from workbench.data.tokenizer_files import Template
from workbench.rules import Resolved

START_VARIABLE = "WORKBENCH_WORKER"
LOOPBACK = "127.0.0.1"

Quantity = Literal["gradient", "weights", "first moment", "second moment"]
"""That parity compares."""
UPDATES_WITH_TIES = 64
"""Nearly tied routing is reported for a run's first so many updates."""


@dataclasses.dataclass(frozen=True)
class Start:
    """What a new rank finds in its environment, as JSON under START_VARIABLE."""

    host: str  # where the notebook listens
    port: int
    key: str  # in hexadecimal; each side proves that it has it
    rank_variable: str  # in which the launcher gives the rank's number
    threads: int
    backend: str | None
    device: str


# ---- Jobs


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a rank needs before any job."""

    settings: dict[str, Any]  # the effective Config as JSON. It can be validated only once `user_code` is installed
    architecture: Architecture
    user_code: list[UserCode]
    weight_files: list[str]  # none if the weights are drawn from the seed
    placement: Array | None = None  # [MoE layers, slots] the expert in each slot; None if they lie in order

    @classmethod
    def of(cls, resolved: Resolved, weight_files: Sequence[str] = ()) -> "Setup":
        return cls(resolved.config.given(), resolved.architecture, resolved.user_code, list(weight_files))


@dataclasses.dataclass(frozen=True)
class Saving:
    """Where checkpoints go, and what their manifests say that only the notebook knows."""

    folder: str
    origin: dict[str, str]
    model_config_json: dict[str, Any]
    template: Template | None
    template_time: str  # ISO 8601
    commits: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Train:
    setup: Setup
    schedule: Schedule
    reference: Array | None  # [response tokens] precomputed log-probabilities
    resume_from: str | None  # a checkpoint's folder
    saving: Saving | None
    whole_gradient: bool = False  # send the first gradient in full, in place of all fingerprints
    first_step: int | None = None  # of the run that this job continues from a checkpoint of its own
    start: Array | None = None  # [held-out response tokens] the starting model's log-probabilities, if they are known
    best_accuracy: float | None = None  # of that run's evaluations so far
    last_weights: str | None = None  # a folder for a checkpoint of the last step, without the optimizer's state


@dataclasses.dataclass(frozen=True)
class Build:
    """Builds a run for timing, and takes a step of warm-up. It stays resident in `slot` until a `Release`."""

    setup: Setup
    schedule: Schedule
    reference: Array | None
    slot: int


@dataclasses.dataclass(frozen=True)
class TimeStep:
    """A step of a resident run, at a learning rate of 0, so that a batch is the same work whenever it is taken."""

    slot: int
    step: int


@dataclasses.dataclass(frozen=True)
class Release:
    """Frees all resident runs."""


@dataclasses.dataclass(frozen=True)
class Score:
    """Log-probabilities of the schedule's pairs under the untrained model."""

    setup: Setup
    schedule: Schedule


class Sampling(NamedTuple):
    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Generate:
    """Replies, on one rank."""

    setup: Setup
    checkpoint: str | None  # whose weights replace the starting ones
    prompts: list[list[int]]
    stop_ids: list[int]
    sampling: Sampling


@dataclasses.dataclass(frozen=True)
class TimeLayer:
    """One MoE layer under several dispatchers, in shuffled rounds."""

    setup: Setup
    variants: list[dict[str, Any]]  # like `Setup.settings`, one for each dispatcher
    routing: Array  # [draws, ranks, tokens, top_k]; the rounds take the draws in turn
    rounds: int
    backward: bool


@dataclasses.dataclass(frozen=True)
class TimeKernel:
    setup: Setup
    kernel: str
    widths: dict[str, int]  # for its module's `sample`
    tokens: list[int]
    rounds: int


@dataclasses.dataclass(frozen=True)
class MeasureRates:
    setup: Setup


@dataclasses.dataclass(frozen=True)
class TimeCollectives:
    setup: Setup
    collectives: list[str]
    sizes: list[int]  # float32 elements of the whole array


@dataclasses.dataclass(frozen=True)
class FindDevices:
    setup: Setup


@dataclasses.dataclass(frozen=True)
class CheckKernel:
    setup: Setup
    kernel: str


@dataclasses.dataclass(frozen=True)
class CheckCollective:
    setup: Setup
    op: str


Standalone = (
    Train | Score | Generate | TimeLayer | TimeKernel | MeasureRates | TimeCollectives
    | FindDevices | CheckKernel | CheckCollective
)  # fmt: skip
Job = Standalone | Build | TimeStep | Release


@dataclasses.dataclass(frozen=True)
class Stop:
    """Asks the job under way to save a checkpoint after its step, and end."""


# ---- Parts of events. Times are seconds of `time.monotonic()` on the rank's host.


class Label(NamedTuple):
    """Why a transfer is made."""

    purpose: str
    pass_name: str = "other"
    layer: int = -1  # -1 outside the layers


@dataclasses.dataclass
class Transfer:
    """A line of the ledger."""

    label: Label
    op: str
    key: str  # the same on every rank that takes part
    sent: dict[int, int]  # peer -> bytes
    started: float
    issued: float = 0.0  # the call that started it returned
    awaited: float = 0.0  # this rank began to wait
    delivered: float = 0.0  # the data had arrived
    ended: float = 0.0  # this rank went on


class Span(NamedTuple):
    start: float
    end: float


HELD_BACK = "weight gradients"
"""The name on a timeline of the part of backward that `overlap="paired"` puts off. Its time counts as backward's."""


class Phase(NamedTuple):
    name: str
    start: float
    end: float


@dataclasses.dataclass(frozen=True)
class Readings:
    """A rank's clock over one step."""

    windows: list[Span]  # in which the clock ran. Each starts at a barrier; there are two if it stopped for parity
    phases: list[Phase]
    transfers: list[Transfer]


@dataclasses.dataclass
class Copies:
    """Counts of the copies of tokens that a forward pass sends to experts."""

    routed: int = 0
    dropped: int = 0
    padding: int = 0  # rows that hold no token


class Departures(NamedTuple):
    """How far an update's results are from AdamW's formula, beyond rounding, as shares of what the formula changes."""

    weights: float
    first_moment: float
    second_moment: float


class OperatorTime(NamedTuple):
    operator: str
    direction: str
    seconds: float


class CollectiveTime(NamedTuple):
    op: str
    sent: int  # bytes from one rank
    seconds: float


class Device(NamedTuple):
    name: str
    memory_bytes: int


# ---- Events


@dataclasses.dataclass(frozen=True)
class Started:
    implementations: dict[str, str]  # toggle -> what it got


@dataclasses.dataclass(frozen=True)
class Stepped:
    step: int
    readings: Readings
    loss: float  # this rank's share, without the balance loss
    grad_norm: float
    learning_rate: float
    pairs: list[int]  # that this rank reports on, numbered within the step
    policy: Array  # [the step's response tokens] log-probabilities, right for those pairs; empty if there are none
    reference: Array
    update: int | None  # the run's steps that change the weights, counted from 1; None for others, and in timing
    departures: Departures | None = None
    balance_loss: float = 0.0
    copies: Copies = dataclasses.field(default_factory=Copies)
    routing: Array | None = None  # rows of (layer, *experts), with `record_routing`
    ties: Array | None = None  # rows of (layer, token, *experts), for tokens whose choice was nearly tied
    memory: dict[str, int] = dataclasses.field(default_factory=dict)  # bytes by kind, in a run's first two updates


@dataclasses.dataclass(frozen=True)
class Fingerprinted:
    """Of a quantity just before an update, which may be one that never comes. The ranks' parts add up to the whole."""

    quantity: Quantity
    update: int
    parts: dict[str, Array]  # by the parameter's global name


@dataclasses.dataclass(frozen=True)
class Scored:
    """Here and in `Evaluated`, all ranks hold the same arrays, so only rank 0's are filled."""

    model: Literal["policy", "reference", "start"]
    log_probabilities: Array  # [response tokens]; of "start", the held-out ones
    transfers: list[Transfer]


@dataclasses.dataclass(frozen=True)
class Evaluated:
    step: int
    loss: float
    policy: Array  # [held-out response tokens]
    reference: Array
    correct: Array  # 1 where the label was the policy's top choice
    transfers: list[Transfer]


@dataclasses.dataclass(frozen=True)
class Generated:
    replies: list[list[int]]  # to the next few prompts


@dataclasses.dataclass(frozen=True)
class Checkpointed:
    """A checkpoint was saved or restored."""

    step: int
    transfers: list[Transfer]


@dataclasses.dataclass(frozen=True)
class OperatorsTimed:
    times: list[OperatorTime]


@dataclasses.dataclass(frozen=True)
class LayerTimed:
    round: int
    dispatch: str
    readings: Readings
    dropped: int
    padding: int


@dataclasses.dataclass(frozen=True)
class KernelTimed:
    tokens: int
    plain_seconds: list[float]  # by round
    fused_seconds: list[float]
    plain_bytes: int  # of memory, beyond its inputs
    fused_bytes: int
    error: float  # the largest, of the value and the gradients
    bound: Literal["memory", "compute"]
    work: float  # the least that it must do: bytes or FLOPs, by `bound`


@dataclasses.dataclass(frozen=True)
class RatesMeasured:
    bytes_per_second: float
    flops: float  # of float32 products, as the kernels make them
    threads: int
    implementations: dict[str, str]
    bfloat16_flops: float
    flops_by_library: dict[str, float]  # in float32
    routines: dict[str, str]  # that the kernels use, by dtype
    device: str = "cpu"  # or the GPU's name


@dataclasses.dataclass(frozen=True)
class CollectivesTimed:
    times: list[CollectiveTime]


@dataclasses.dataclass(frozen=True)
class DevicesFound:
    devices: list[Device]  # all that the rank's host shows
    build: str  # what its Paddle was built for
    without_triton: str | None  # why a GPU cannot run Triton's kernels


@dataclasses.dataclass(frozen=True)
class Checked:
    error: float  # relative; the largest of the result and any gradients
    what: str  # that ran


@dataclasses.dataclass(frozen=True)
class Done:
    peak_memory: int  # bytes


Event = (
    Started | Stepped | Fingerprinted | Scored | Evaluated | Generated | Checkpointed | OperatorsTimed
    | LayerTimed | KernelTimed | RatesMeasured | CollectivesTimed | DevicesFound | Checked | Done
)  # fmt: skip


# ---- What a rank says for itself, at any time


@dataclasses.dataclass(frozen=True)
class Hello:
    rank: int
    pid: int
    host: str


@dataclasses.dataclass
class Pulse:
    """Whether a rank is getting anywhere, and if not, whether it waits for others."""

    beats: int = 0  # goes up with each layer and each transfer
    waiting: bool = False
    memory: int = 0  # its peak so far, in bytes


@dataclasses.dataclass(frozen=True)
class Failed:
    cause: str  # continues a sentence that begins with the rank
    out_of_memory: bool = False


Message = Job | Stop | Event | Hello | Pulse | Failed
Kind = TypeVar("Kind", bound=Message)


def all_of(kind: type[Kind], messages: Sequence[Message]) -> list[Kind]:
    """The same messages, which must all be of one kind."""
    found: list[Kind] = [message for message in messages if isinstance(message, kind)]
    if len(found) != len(messages):
        raise TypeError(f"expected {kind.__name__} from every rank, got {[type(m).__name__ for m in messages]}")
    return found
