"""Builds this rank's part of a decoder: its stage, its experts, its slices, and the tape's cuts."""

from collections.abc import Callable
from typing import Any

from paddle import Tensor, nn

from workbench.arrays import Array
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

Around = Callable[[int, Callable[[], Tensor]], Tensor]
"""Is given a layer's number and its forward, and runs that. What it records on the tape surrounds the layer's backward."""


class _TapedLayer(Wrapper):
    """A decoder layer whose backward is a stretch of the tape of its own, and whose transfers carry its number."""

    def __init__(self, inner: nn.Layer, number: int, around: Around) -> None:
        super().__init__(inner)
        self.number = number
        self.around = around

    def forward(self, x: Tensor, *rest: Any) -> Tensor:
        tape = tapes.current()
        tape.comm.pulse.beats += 1  # a sign of progress, so that the run is not taken for stalled
        x = tape.cut(x)
        tape.layer = self.number
        y = self.around(self.number, lambda: self.inner(x, *rest))
        tape.layer = -1  # outside the layers
        return y


class _Recomputed(Wrapper):
    """A layer of which only the inputs are kept. Backward runs it again."""

    def forward(self, *inputs: Any) -> Tensor:
        return tapes.current().recompute(lambda: self.inner(*inputs))


def _cut_output(_layer: nn.Layer, _inputs: Any, output: Tensor) -> Tensor:
    return tapes.current().cut(output)


def build_decoder(
    ops: Ops, model: Architecture, c: Config, comm: Communicator, adapters: Adapters | None,
    observe: Callable[[Routed], None], around: Around, placement: Array | None = None,
) -> Decoder:  # fmt: skip
    """This rank's part of the decoder, with its weights described but not yet allocated.

    `observe` is told what each MoE layer did with each batch. `placement` is [MoE layers, slots].
    """
    decoder = Decoder(ops, model, *comm.grid.chunks(model.layers, comm["pipeline"].index))
    if adapters:
        adapters.add_to(decoder)
    recomputed = c.recompute_granularity if c.recompute else None
    for number, layer in zip(decoder.held, decoder.layers, strict=True):
        if isinstance(layer.mlp, Moe):
            slots = None if placement is None else placement[model.moe_layers.index(number)]
            layer.mlp = ExpertParallel(layer.mlp, comm["expert"], c, observe, slots)
        if recomputed == "core_attn":
            layer.attention.core = _Recomputed(layer.attention.core)
        # The residual stream is used both before and after the MLP's collectives, so it must be cut: see `tape`.
        layer.attention_add.register_forward_post_hook(_cut_output)
    if comm["tensor"].size > 1:
        split_tensors(decoder, comm["tensor"], c)
    for index, (number, layer) in enumerate(zip(decoder.held, decoder.layers, strict=True)):
        if recomputed == "full_attn":
            layer.attention = _Recomputed(layer.attention)
        decoder.layers[index] = _TapedLayer(_Recomputed(layer) if recomputed == "full" else layer, number, around)
    for weight in weights_of(decoder):
        if model.tied and "embed_tokens" in weight.pieces[0].name:
            weight.reduce_over = "ends"  # the first stage and the last both hold it
    return decoder
