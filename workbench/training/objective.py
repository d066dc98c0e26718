"""From per-token log-probabilities to a step's loss, which does not depend on how the step is split."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from workbench import registry
from workbench.config import Config
from workbench.data.batches import Array
from workbench.data.tokens import Example
from workbench.training.losses import Scores


class Responses:
    """The response tokens of some pairs in one flat order: pair by pair, chosen then rejected."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.lengths = np.array([[len(e.chosen), len(e.rejected)] for e in examples], np.int64).reshape(-1, 2)
        self.starts = np.concatenate([[0], np.cumsum(self.lengths.sum(axis=1))])
        self.size = int(self.starts[-1])

    def tokens(self, pairs: Sequence[int] | Array) -> Array:
        """Where these pairs' tokens lie."""
        return np.concatenate([np.empty(0, np.int64), *(np.arange(*self.starts[p : p + 2]) for p in pairs)])


class Objective:
    def __init__(self, c: Config) -> None:
        entries = [registry.LOSSES[name] for name in c.losses]
        weights = c.loss_weights or [1.0] * len(entries)
        self.config = c
        self.terms = [(entry.load(), weight) for entry, weight in zip(entries, weights, strict=True)]
        self.coupled = any(entry.coupled for entry in entries)

    def loss(self, step: Responses, pairs: Sequence[int], policy: Tensor, reference: Array) -> Tensor:
        """These pairs' share of the step's loss, from the log-probabilities of their tokens."""
        c, lengths = self.config, step.lengths[list(pairs)]
        sizes = lengths.ravel()
        response = np.repeat(np.arange(len(sizes)), sizes)
        place = np.arange(len(response)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        damping = np.where(place < lengths.min(axis=1)[response // 2], 1.0, 1.0 if c.ld_alpha is None else c.ld_alpha)

        def sums(values: Tensor) -> list[Tensor]:
            zeros = paddle.zeros([len(sizes)], "float64")
            return paddle.index_add(zeros, paddle.to_tensor(response), 0, values).reshape([-1, 2]).unbind(1)

        policy = policy.astype("float64")
        chosen, rejected = sums(policy * paddle.to_tensor(damping))
        reference_chosen, reference_rejected = sums(paddle.to_tensor(reference * damping))
        chosen_tokens, rejected_tokens = paddle.to_tensor(lengths.astype(np.float64)).unbind(1)
        nll = sums(policy)[0] * -(len(step.lengths) / step.lengths[:, 0].sum())
        scores = Scores(chosen, rejected, reference_chosen, reference_rejected, chosen_tokens, rejected_tokens, nll, c)

        total = nll * (c.sft_loss_ratio or 0.0)
        for function, weight in self.terms:
            term = function(scores)
            if not isinstance(term, Tensor) or term.shape != [len(pairs)]:
                raise ValueError(f"the loss {function.__name__} must return a tensor with one value for each pair")
            total = total + term.astype("float64") * (weight * c.pref_loss_ratio)
        return total.sum() / len(step.lengths)
