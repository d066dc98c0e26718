"""The decoder's building blocks. Activations are [tokens, width]: a batch is one run of tokens."""

from collections.abc import Iterator

from paddle import Tensor, nn

from workbench.arrays import Array
from workbench.data.batches import Batch
from workbench.model.ops import Ops
from workbench.model.weights import Weight
from workbench.weights.pieces import Piece
from workbench_kernels._bfloat16 import computable


def weights_of(module: nn.Layer) -> list[Weight]:
    """The weights of a layer and all inside it, in the order of construction. A tied weight is listed once."""

    def walk() -> Iterator[Weight]:
        for layer in module.sublayers(include_self=True):
            yield from (value for value in vars(layer).values() if isinstance(value, Weight))

    return list(dict.fromkeys(walk()))


class Wrapper(nn.Layer):
    """Base of the layers that adapters and parallelism put around the model's own."""

    def __init__(self, inner: nn.Layer) -> None:
        super().__init__()
        self.inner = inner


class Linear(nn.Layer):
    """From [rows, inputs] to [rows, outputs]. `names` maps each projection's name to its number of outputs.

    Several projections are computed as one product, and their outputs lie side by side. With `stack`, the projections
    belong to that many experts, in order, and expert e takes the next counts[e] rows.
    """

    def __init__(self, ops: Ops, names: dict[str, int], inputs: int, bias: bool = False, stack: int = 0) -> None:
        super().__init__()
        self.ops = ops
        self.weight = Weight([Piece.whole(f"{name}.weight", size, inputs) for name, size in names.items()], stack)
        self.bias = Weight([Piece.whole(f"{name}.bias", size) for name, size in names.items()]) if bias else None
        self.adds_bias = True  # if it has one. Of ranks whose results are summed, only one may

    def forward(self, x: Tensor, counts: Array | None = None) -> Tensor:
        bias = computable(self.bias.value) if self.bias and self.adds_bias else None
        return self.ops.linear(x, self.weight.value, bias, counts)


class RmsNorm(nn.Layer):
    def __init__(self, ops: Ops, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.ops = ops
        self.eps = eps
        self.weight = Weight([Piece.whole(f"{name}.weight", width)])

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, computable(self.weight.value), self.eps)


class Residual(nn.Layer):
    """x + scale * dropout(branch). `site` numbers the place in the model, so that each has a dropout mask of its own."""

    def __init__(self, ops: Ops, scale: float, site: int) -> None:
        super().__init__()
        self.ops = ops
        self.scale = scale
        self.site = site

    def forward(self, branch: Tensor, batch: Batch, x: Tensor) -> Tensor:
        return self.ops.dropout_add(branch, x, self.scale, batch.dropout, batch.dropout_keys(self.site))


class Mlp(nn.Layer):
    """A gated MLP, down(silu(gate(x)) * up(x)), from [rows, hidden] to the same.

    With `experts`, it is a stack of that many, and expert e takes the next counts[e] rows.
    """

    def __init__(self, ops: Ops, name: str, hidden: int, width: int, experts: int = 0, bias: bool = False) -> None:
        super().__init__()
        self.ops = ops
        owners = [f"{name}.{expert}" for expert in range(experts)] or [name]

        def linear(kinds: tuple[str, ...], outputs: int, inputs: int) -> Linear:
            names = {f"{owner}.{kind}_proj": outputs for owner in owners for kind in kinds}
            return Linear(ops, names, inputs, bias, stack=experts)

        products = [("gate", "up")] if ops.join_ffn else [("gate",), ("up",)]
        self.gate_up = nn.LayerList([linear(kinds, width, hidden) for kinds in products])
        self.down = linear(("down",), hidden, width)

    def forward(self, x: Tensor, batch: Batch | None = None, counts: Array | None = None) -> Tensor:
        """`batch` is not read: it is taken so that a dense MLP is called like a MoE block."""
        gate_and_up = [product(x, counts) for product in self.gate_up]  # two of [rows, width], or one joined
        return self.down(self.ops.swiglu(*gate_and_up), counts)
