"""The kernels on bfloat16 weights, against ml_dtypes and NumPy; and where their gradients go."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from workbench_kernels import _bfloat16, embedding, head, linear
from workbench_kernels._gradients import add_up_in, held_back

rng = np.random.default_rng()


@pytest.fixture(autouse=True)
def _seeded():
    rng.bit_generator.state = np.random.PCG64(0).state


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def trained(values, dtype="bfloat16"):
    weight = paddle.to_tensor(values)
    weight = _bfloat16.narrowed(weight) if dtype == "bfloat16" else weight
    weight.stop_gradient = False
    add_up_in(weight, paddle.zeros(values.shape))
    return weight


def error(got, want):
    return np.linalg.norm(got.numpy() - want) / np.linalg.norm(want)


def test_rounding_is_to_nearest_and_ties_to_even():
    lower_halves = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lower_halves).view(np.float32)
    with np.errstate(invalid="ignore"):
        want = rounded(values)
    x = paddle.to_tensor(values)
    np.testing.assert_array_equal(_bfloat16.widened(_bfloat16.narrowed(x)).numpy(), want)
    np.testing.assert_array_equal(_bfloat16._round(x).numpy(), want)


@pytest.mark.parametrize(("version", "of_dw"), [(linear.fused, 1e-6), (linear.plain, 4e-3)])
@pytest.mark.parametrize("counts", [None, np.array([9, 0, 24])])
def test_each_product_takes_rounded_inputs(version, of_dw, counts):
    """Autograd hands the twin's weight a bfloat16 gradient."""
    x, w, dy = normal(33, 17), normal(3, 40, 17), normal(33, 40)
    expert = np.repeat([0, 2], [9, 24]) if counts is not None else np.zeros(33, int)
    weight = trained(w if counts is not None else w[0])
    leaf = paddle.to_tensor(x, stop_gradient=False)
    y = version(leaf, weight, None, counts)
    y.backward(paddle.to_tensor(dy))
    dw = np.einsum("te,to,ti->eoi", np.eye(3)[expert], rounded(dy), rounded(x))
    assert error(y, np.einsum("ti,toi->to", rounded(x), rounded(w)[expert])) < 1e-6
    assert error(leaf.grad, np.einsum("to,toi->ti", rounded(dy), rounded(w)[expert])) < 1e-6
    assert error(weight.main_grad, dw if counts is not None else dw[0]) < of_dw


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 4e-3)])
@pytest.mark.parametrize("kept", [0, 2**17, 2**24])
def test_a_tied_table_gets_the_twins_gradient_however_many_logits_are_kept(monkeypatch, dtype, tolerance, kept):
    monkeypatch.setattr(head, "KEPT_LOGITS", kept)
    table, slope = normal(5000, 16) / 2, normal(50, 2)
    ids, labels = rng.integers(-2, 30, 50), rng.integers(0, 5000, 50)

    def result(version):
        weight = trained(table, dtype)
        x = getattr(embedding, version)(weight, ids, 0.5)
        y = getattr(head, version)(x, weight, np.arange(50), labels, 1.0)[:, :2]
        y.backward(paddle.to_tensor(slope))
        return y, weight.main_grad

    for got, want in zip(result("fused"), result("plain"), strict=True):
        assert error(got, want.numpy()) < tolerance


def test_the_heads_backward_can_run_twice():
    x = paddle.to_tensor(normal(7, 16), stop_gradient=False)
    y = head.fused(x, paddle.to_tensor(normal(90, 16)), np.arange(7), np.arange(7), 1.0)[:, 1].sum()
    first, second = (paddle.grad([y], [x], retain_graph=True)[0] for _ in range(2))
    assert error(second, first.numpy()) < 1e-6


@pytest.mark.parametrize("version", [linear.fused, linear.gpu])
@pytest.mark.parametrize("counts", [None, np.array([2, 0, 3])])
@pytest.mark.parametrize("is_first_layer", [False, True])
def test_a_held_back_gradient_is_that_of_its_own_moment(version, counts, is_first_layer):
    x, dy = normal(5, 4), normal(5, 4)
    weight = trained(normal(4, 4) if counts is None else normal(3, 4, 4), "float32")
    leaf = paddle.to_tensor(x, stop_gradient=is_first_layer) * 1
    later = []
    before = held_back.set(later)
    (version(leaf, weight, None, counts) + leaf).backward(paddle.to_tensor(dy))  # the sum's gradient is used twice
    held_back.reset(before)
    assert len(later) == 1 and not weight.main_grad.numpy().any()
    later.pop()()
    want = dy.T @ x if counts is None else np.stack([dy[:2].T @ x[:2], np.zeros((4, 4)), dy[2:].T @ x[2:]])
    assert error(weight.main_grad, want) < 1e-6


def test_the_gpus_experts_have_the_twins_gradients():
    x, w, dy, counts = normal(5, 4), normal(3, 6, 4), normal(5, 6), np.array([2, 0, 3])

    def gradients(version):
        leaves = [paddle.to_tensor(values, stop_gradient=False) for values in (x, w)]
        return paddle.grad([version(*leaves, None, counts)], leaves, [paddle.to_tensor(dy)])

    for got, want in zip(gradients(linear.gpu), gradients(linear.plain), strict=True):
        assert error(got, want.numpy()) < 1e-6
