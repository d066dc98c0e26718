"""Where a weight's gradient is added up, and when."""

import contextvars
from collections.abc import Callable

import paddle
from paddle import Tensor

from ._buffers import Array, floats, view

held_back: contextvars.ContextVar[list[Callable[[], object]] | None] = contextvars.ContextVar("held", default=None)
"""While it is a list, a backward may append the work for its weight's gradient, which the list's owner runs later."""


def add_up_in(weight: Tensor, total: Tensor) -> None:
    """Makes every gradient of `weight` add to `total`, which is float32 even if the weight is narrower."""
    weight.main_grad = total  # Paddle's name for it
    if weight.dtype == total.dtype:
        weight._copy_gradient_from(total)
        return

    def widen(gradient: Tensor | None) -> None:
        if gradient is not None and gradient._is_initialized():  # a kernel may have added it in place
            total.add_(gradient.astype(total.dtype))
            gradient._clear_data()  # so that autograd keeps no narrow sum beside it

    weight._register_grad_hook(widen)


def total_of(weight: Tensor) -> Tensor | None:
    """The float32 tensor to which a kernel may add the weight's gradient itself, if there is one."""
    total = getattr(weight, "main_grad", weight.grad if weight.is_leaf else None)
    is_usable = total is not None and total._is_initialized() and total.is_contiguous()
    return total if is_usable and total.dtype == paddle.float32 else None  # type: ignore[union-attr]


def gradient_buffer(weight: Tensor) -> tuple[Tensor | None, Array]:
    """Returns what backward should hand to autograd for a weight, and the array to add its gradient to.

    Where that array is the weight's total, autograd is handed None.
    """
    if (total := total_of(weight)) is not None:
        return None, floats(total)
    if weight.dtype != paddle.float32:
        raise TypeError(f"a {weight.dtype} weight needs a float32 total for its gradient: see `add_up_in`")
    fresh = paddle.zeros(weight.shape, "float32")
    return fresh, view(fresh)
