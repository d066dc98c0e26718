"""Gradients and weights of which a rank keeps only its share, and holds the whole just while a layer needs it.

Follows: Rajbhandari et al. 2020, ZeRO: Memory Optimizations Toward Training Trillion Parameter Models, arXiv:1910.02054.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence

import paddle
from paddle import Tensor

from workbench.parallel import tape as tapes
from workbench.parallel.communicator import Label, Pending, size_in_bytes
from workbench.training.flat import OUTSIDE, Flat
from workbench.training.memory import Buffers
from workbench_kernels._buffers import empty
from workbench_kernels._gradients import add_up_in


def _passing_buffer(size: int, like: Tensor) -> Tensor:
    """On a CPU it is the kernels' kind, which fits the hole that the last one left. Paddle's own would grow the heap."""
    if not like.place.is_cpu_place():
        return paddle.empty([size], like.dtype)
    words, _ = empty([-(-size * like.element_size() // 4)])
    return words if like.dtype == paddle.float32 else words.view(like.dtype)[:size]


class _Views:
    """A tensor for each weight, whose memory comes and goes. Autograd holds on to the tensors, and so to no memory."""

    def __init__(self, flat: Flat, dtype: str) -> None:
        self._flat = flat
        self.tensors = list(flat.views(paddle.empty([flat.size], dtype)))

    def bind(self, buffer: Tensor) -> None:
        for view, tensor in zip(self._flat.views(buffer), self.tensors, strict=True):
            view._share_buffer_to(tensor)

    def clear(self) -> None:
        for tensor in self.tensors:
            tensor._clear_data()


class GradientShard:
    """Stage 2. Each micro-batch's gradient is made whole, and only this rank's `own` share of its sum is kept."""

    def __init__(self, flat: Flat, buffers: Buffers) -> None:
        self.own = paddle.zeros([flat.own_size], "float32")
        self._flat = flat
        self._buffers = buffers
        self._whole: Tensor | None = None
        self._views = _Views(flat, "float32")
        for weight, total in zip(flat.weights, self._views.tensors, strict=True):
            add_up_in(weight.value, total)
        self._views.clear()

    def open(self) -> None:
        """Before any backward of the weights. Both halves of a batch add to one buffer."""
        if self._whole is None:
            self._whole = _passing_buffer(self._flat.size, self.own).zero_()
            self._buffers.take(size_in_bytes(self._whole))
            self._views.bind(self._whole)

    def start_reduction(self, label: Label) -> Pending:
        assert self._whole is not None
        size = size_in_bytes(self._whole)
        pending = self._flat.group.reduce_scatter(self._whole, label)
        self._whole = None
        self._views.clear()

        def add(share: Tensor) -> Tensor:
            self._buffers.give_back(size)
            return self.own.add_(share)

        return pending.then(add)


class WeightShard:
    """Stage 3. The weights have values only between `use` and `release`."""

    def __init__(self, flat: Flat, dtype: str, buffers: Buffers) -> None:
        self.flat = flat
        self.own = paddle.zeros([flat.own_size], dtype)
        self._buffers = buffers
        self._whole_bytes = flat.size * self.own.element_size()
        self._users = 0  # passes that take turns may be in the same layer
        self._views = _Views(flat, dtype)
        for weight, value in zip(flat.weights, self._views.tensors, strict=True):
            weight.value = value
        self._views.clear()

    def start_gathering(self, label: Label) -> Pending:
        self._buffers.take(self._whole_bytes)
        return self.flat.group.all_gather(self.own, label, out=_passing_buffer(self.flat.size, self.own))

    def use(self, gathering: Pending) -> None:
        self._views.bind(gathering.wait())
        self._users += 1

    def release(self) -> None:
        self._buffers.give_back(self._whole_bytes)
        self._users -= 1
        if not self._users:
            self._views.clear()


class Gatherer:
    """Gathers a decoder's weights for each pass, layer by layer, with the next layer's already on their way."""

    def __init__(self, shards: Sequence[WeightShard], chunks: Sequence[range]) -> None:
        self._chunks = chunks
        self._by_layer = collections.defaultdict[int, list[WeightShard]](list)
        self._ahead: dict[tapes.Tape, list[Pending]] = {}
        for shard in shards:
            self._by_layer[shard.flat.layer].append(shard)

    @contextlib.contextmanager
    def outside_layers(self) -> Iterator[None]:
        """Those are gathered once for a whole step, since two stages may share a tied embedding."""
        self._use(OUTSIDE, self._start(OUTSIDE, "other"))
        yield
        self._release(OUTSIDE)

    def around(self, layer: int, forward: Callable[[], Tensor]) -> Tensor:
        """Runs a layer, and has its weights gathered again for its backward."""
        if not self._by_layer[layer]:
            return forward()
        tape = tapes.current()
        tape.later(lambda: self._release(layer))
        self._enter(tape, layer, tape.pass_name, then=layer + 1)
        y = tape.cut(forward())  # so that none of its backward runs before the step below
        self._release(layer)
        tape.later(lambda: self._enter(tape, layer, "backward", then=layer - 1))
        return y

    def _enter(self, tape: tapes.Tape, layer: int, pass_name: str, then: int) -> None:
        gathering = self._ahead.pop(tape, None) or self._start(layer, pass_name)
        if any(layer in chunk and then in chunk for chunk in self._chunks) and self._by_layer[then]:
            self._ahead[tape] = self._start(then, pass_name)
        self._use(layer, gathering)
        tape.comm.keep_moving()

    def _start(self, layer: int, pass_name: str) -> list[Pending]:
        return [shard.start_gathering(Label("parameters", pass_name, layer)) for shard in self._by_layer[layer]]

    def _use(self, layer: int, gathering: list[Pending]) -> None:
        for shard, pending in zip(self._by_layer[layer], gathering, strict=True):
            shard.use(pending)

    def _release(self, layer: int) -> None:
        for shard in self._by_layer[layer]:
            shard.release()
