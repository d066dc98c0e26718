"""Builds this rank's part of a decoder: its stage, its experts, its slices, and the tape's cuts."""

from collections.abc import Callable
from typing import Any

from paddle import Tensor, nn

from workbench.catalog.architecture import Architecture
from workbench.config import Config
from workbench.model.decoder import Decoder
from workbench.model.layers import Wrapper, weights_of
from workbench.model.lora import Adapters
from workbench.model.moe import Moe
from workbench.model.ops import Ops
from workbench.parallel import tape as tapes
from workbench.parallel.communicator import Communicator
from workbench.parallel.experts import ExpertParallel, Routed
from workbench.parallel.tensor import split_tensors
from workbench.topology.grid import share


class _TapedLayer(Wrapper):
    """A decoder layer whose backward is a stretch of the tape of its own.

    That lets it label its transfers with its number, be recomputed, and report when its gradients are complete.
    """

    def __init__(self, inner: nn.Layer, number: int, recompute: bool, after_backward: Callable[[int], None]) -> None:
        super().__init__(inner)
        self.number = number
        self.recompute = recompute
        self.after_backward = after_backward

    def forward(self, x: Tensor, *rest: Any) -> Tensor:
        tape = tapes.current()
        tape.comm.pulse.beats += 1  # a sign of progress, so that the run is not taken for stalled
        x = tape.cut(x)
        tape.layer = self.number
        tape.after_weight_gradients(lambda: self.after_backward(self.number))
        y = tape.recompute(lambda: self.inner(x, *rest)) if self.recompute else self.inner(x, *rest)
        tape.layer = -1  # outside the layers
        return y


def _cut_output(_layer: nn.Layer, _inputs: Any, output: Tensor) -> Tensor:
    return tapes.current().cut(output)


def build_decoder(
    ops: Ops, model: Architecture, c: Config, comm: Communicator, adapters: Adapters | None,
    observe: Callable[[Routed], None], after_backward: Callable[[int], None],
) -> Decoder:  # fmt: skip
    """This rank's part of the decoder, with its weights described but not yet allocated.

    `observe` is told what each MoE layer did with each batch. `after_backward(layer)` is called each time that a
    batch's backward has passed through that layer.
    """
    stages = comm["pipeline"]
    decoder = Decoder(ops, model, share(model.layers, stages.index, stages.size))
    if adapters:
        adapters.add_to(decoder)
    for layer in decoder.layers:
        if isinstance(layer.mlp, Moe):
            layer.mlp = ExpertParallel(layer.mlp, comm["expert"], c, observe)
        # The residual stream is used both before and after the MLP's collectives, so it must be cut: see `tape`.
        layer.attention_add.register_forward_post_hook(_cut_output)
    if comm["tensor"].size > 1:
        split_tensors(decoder, comm["tensor"], c)
    for index, number in enumerate(decoder.held):
        decoder.layers[index] = _TapedLayer(decoder.layers[index], number, c.recompute, after_backward)
    for weight in weights_of(decoder):
        if model.tied and "embed_tokens" in weight.pieces[0].name:
            weight.reduce_over = "ends"  # the first stage and the last both hold it
    return decoder
