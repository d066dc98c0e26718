"""The terms in which a kernel declares what it costs, for the forecast to add up."""

import collections
from typing import Any, Literal

Work = Literal[
    "matrix_flops",
    "attention_flops",
    "activation_bytes",  # read and written by a fused kernel, or by a product
    "unfused_bytes",  # in and out of a kernel that is several plain operators
    "unfused_scores",  # through plain attention's mask and softmax
    "weight_bytes",
    "updated_parameters",
    "operators",  # calls from Python
]
"""The kinds of work. A hardware profile has a rate for each."""

Amount = Any
"""A number, or an array with one for each rank."""


class Cost:
    """What some kernels do in one step: work by kind in each direction, and the memory that they hold in between."""

    def __init__(self, number_bytes: int, batches: int, device: str) -> None:
        self.device = device
        self.number_bytes = number_bytes  # of a weight, and of a product's input
        self.element_bytes = 4 if device == "cpu" else number_bytes  # of any other activation
        self.batches = batches  # in a step. Rows are summed over them, but each calls a kernel anew
        self.forward: dict[Work, Amount] = collections.defaultdict(float)
        self.backward: dict[Work, Amount] = collections.defaultdict(float)
        self.kept_bytes: Amount = 0.0
        self.deferrable_flops: Amount = 0.0  # those of `backward` that can be held back

    def add(self, kind: Work, amount: Amount, *, backward_times: float) -> None:
        """Forward does `amount`, and backward so many times as much."""
        self.forward[kind] = self.forward[kind] + amount
        self.add_to_backward(kind, amount * backward_times)

    def add_to_backward(self, kind: Work, amount: Amount) -> None:
        self.backward[kind] = self.backward[kind] + amount

    def call(self, operators: float) -> None:
        """So many calls from Python for each batch, in each direction."""
        self.add("operators", self.batches * operators, backward_times=1)

    def keep(self, elements: Amount) -> None:
        self.kept_bytes = self.kept_bytes + elements * self.element_bytes

    def stream(self, elements: Amount, *, fused: bool, kept: Amount = 0) -> None:
        """A kernel bound by memory, which reads and writes so many elements in forward, and keeps some."""
        self.add("activation_bytes" if fused else "unfused_bytes", elements * self.element_bytes, backward_times=1.5)
        operators = 1 if fused else 2  # and each plain operator keeps its own input
        self.call(operators)
        self.keep(kept * operators)

    def product(self, rows: Amount, inputs: Amount, outputs: Amount, *, trained: bool, matrices: int = 1) -> None:
        """[rows, inputs] by [inputs, outputs], with the rows shared out among `matrices` experts."""
        weights = inputs * outputs
        gradients = 2 if trained else 1  # of the input, and of the weight
        weight_passes = 3 if trained else 1  # its gradient is read and written too
        self.add("matrix_flops", rows * (2.0 * weights), backward_times=gradients)
        self.add("weight_bytes", weights * self.number_bytes * self.batches * matrices, backward_times=weight_passes)
        self.add("activation_bytes", rows * ((inputs + outputs) * self.element_bytes), backward_times=gradients)
        if trained:
            self.kept_bytes = self.kept_bytes + rows * inputs * self.number_bytes
