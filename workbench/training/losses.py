"""The preference losses. Each takes `Scores` and returns one term for each pair; the step takes their mean."""

import dataclasses
import math

import paddle
from paddle import Tensor
from paddle.nn.functional import relu
from paddle.nn.functional import sigmoid as logistic

from workbench.config import Config


def log_sigmoid(x: Tensor) -> Tensor:
    return -paddle.nn.functional.softplus(-x, threshold=40)


@dataclasses.dataclass(frozen=True)
class Scores:
    """Summed log-probabilities and lengths of the responses, as float64 tensors of [pairs]."""

    chosen: Tensor
    rejected: Tensor
    reference_chosen: Tensor  # zeros when there is no reference
    reference_rejected: Tensor
    chosen_tokens: Tensor
    rejected_tokens: Tensor
    chosen_nll: Tensor  # scaled so that its mean over the step is the cross-entropy of a chosen token
    config: Config

    @property
    def beta(self) -> float:
        return self.config.beta

    @property
    def a(self) -> Tensor:
        """The chosen response's log-ratio of policy to reference."""
        return self.chosen - self.reference_chosen

    @property
    def b(self) -> Tensor:
        """The rejected response's."""
        return self.rejected - self.reference_rejected

    @property
    def margin(self) -> Tensor:
        """a - b, each first mapped by the f-divergence."""
        return self._diverge(self.a) - self._diverge(self.b)

    @property
    def margin_per_token(self) -> Tensor:
        return self._diverge(self.a) / self.chosen_tokens - self._diverge(self.b) / self.rejected_tokens

    def smoothed(self, x: Tensor) -> Tensor:
        """The logistic loss of x, under label smoothing."""
        flip = self.config.label_smoothing
        return -(1 - flip) * log_sigmoid(x) - flip * log_sigmoid(-x)

    def _diverge(self, x: Tensor) -> Tensor:
        match self.config.f_divergence_type:
            case "forward_kl":
                return -paddle.expm1(-x)
            case "js_divergence":
                return math.log(2) + log_sigmoid(x)
            case "alpha_divergence":
                power = self.config.f_alpha_divergence_coef - 1
                return paddle.expm1(power * x) / power
        return x


def sigmoid(s: Scores) -> Tensor:
    return s.smoothed(s.beta * s.margin)


def sigmoid_norm(s: Scores) -> Tensor:
    return -log_sigmoid(s.beta * s.margin_per_token)


def hinge(s: Scores) -> Tensor:
    return relu(1 - s.beta * s.margin)


def ipo(s: Scores) -> Tensor:
    return (s.margin_per_token - 0.5 / s.beta).square()


def robust(s: Scores) -> Tensor:
    x, flip = s.beta * s.margin, s.config.label_smoothing
    return (-(1 - flip) * log_sigmoid(x) + flip * log_sigmoid(-x)) / (1 - 2 * flip)


def exo_pair(s: Scores) -> Tensor:
    x, flip = s.beta * s.margin, s.config.label_smoothing
    return logistic(x) * (log_sigmoid(x) - math.log(1 - flip)) + logistic(-x) * (log_sigmoid(-x) - math.log(flip))


def udpo(s: Scores) -> Tensor:
    x, odds = s.beta * s.margin, s.config.label_smoothing / (1 - s.config.label_smoothing)
    # σ(x) + qσ(-x) = σ(x) / σ(x - log q)
    likelihood = log_sigmoid(x) - (log_sigmoid(x - math.log(odds)) if odds else 0.0)
    return -(1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * likelihood


def nca_pair(s: Scores) -> Tensor:
    return -log_sigmoid(s.beta * s.a) - (log_sigmoid(-s.beta * s.a) + log_sigmoid(-s.beta * s.b)) / 2


def bco_pair(s: Scores) -> Tensor:
    return -log_sigmoid(s.beta * s.a) - log_sigmoid(-s.beta * s.b)


def sppo_hard(s: Scores) -> Tensor:
    return (s.a - 0.5 / s.beta).square() + (s.b + 0.5 / s.beta).square()


def apo_zero(s: Scores) -> Tensor:
    return logistic(-s.beta * s.a) + logistic(s.beta * s.b)


def apo_down(s: Scores) -> Tensor:
    return logistic(s.beta * s.a) + logistic(-s.beta * (s.a - s.b))


def discopop(s: Scores) -> Tensor:
    x = s.beta * s.margin
    sharp = x / s.config.discopop_tau
    return -logistic(-sharp) * log_sigmoid(x) + paddle.exp(log_sigmoid(sharp) - x)


def dpop(s: Scores) -> Tensor:
    return -log_sigmoid(s.beta * (s.a - s.b)) + s.config.dpop_lambda * _positive_part(-s.a)


def simpo(s: Scores) -> Tensor:
    return s.smoothed(s.beta * (s.chosen / s.chosen_tokens - s.rejected / s.rejected_tokens) - s.config.simpo_gamma)


def odds_ratio(s: Scores) -> Tensor:
    def log_odds(log_p: Tensor) -> Tensor:
        return log_p - paddle.log(-paddle.expm1(log_p.clip(max=-1e-7)))  # float32 cannot tell p from 1 beyond this

    return -log_sigmoid(log_odds(s.chosen / s.chosen_tokens) - log_odds(s.rejected / s.rejected_tokens))


def sft(s: Scores) -> Tensor:
    return s.chosen_nll


def aot(s: Scores) -> Tensor:
    return s.smoothed(s.beta * (_sorted(s.chosen - s.rejected) - _sorted(s.reference_chosen - s.reference_rejected)))


def aot_unpaired(s: Scores) -> Tensor:
    return s.smoothed(s.beta * (_sorted(s.a) - _sorted(s.b)))


def kto_pair(s: Scores) -> Tensor:
    chosen_kl, rejected_kl = _positive_part(s.a.mean()), _positive_part(s.b.mean())
    return (logistic(-s.beta * (s.a - rejected_kl)) + logistic(-s.beta * (chosen_kl - s.b))) / 2


KINK = 1e-4
"""At the first step every log-ratio is 0 but for rounding, exactly on the kink of max(0, x). Values
this close take the rising side's gradient, as PaddleNLP does at 0, so that rounding, and with it the
layout, cannot pick the side."""


def _positive_part(x: Tensor) -> Tensor:
    value = x.detach()
    return relu(value) + (x - value) * (value > -KINK).astype(x.dtype)


def _sorted(x: Tensor) -> Tensor:
    return paddle.gather(x, paddle.argsort(x.detach(), stable=True))
