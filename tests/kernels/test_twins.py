"""Every fused kernel against its plain twin, in value and gradient."""

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench_kernels import adamw, attention, dropout_add, head, linear, moe_permute, rms_norm, rope, swiglu

seeded = settings(max_examples=30, derandomize=True, deadline=None, database=None)
rows = st.sampled_from([0, 1, 2, 7, 33, 130])
width = st.sampled_from([1, 3, 8, 17, 67])
magnitude = st.sampled_from([1e-3, 1.0, 1e3])
flag = st.booleans()


def normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype("float32")


def differentiate(function, arrays, strided=False, frozen=()):
    leaves = [paddle.to_tensor(a.T.copy() if strided else a, stop_gradient=i in frozen) for i, a in enumerate(arrays)]
    flip = lambda t: t.transpose(list(range(t.ndim))[::-1]) if strided else t  # noqa: E731
    out = function(*map(flip, leaves))
    if not out.stop_gradient:
        seed = normal(*out.shape, seed=9)
        paddle.autograd.backward([out], [flip(paddle.to_tensor(seed.T.copy() if strided else seed))])
    return [out.numpy()] + [np.zeros(t.shape) if t.grad is None else t.grad.numpy() for t in leaves]


def assert_twins(module, call, arrays, strided=False, frozen=(), tolerance=2e-5, floor=1e-12):
    want = differentiate(lambda *xs: call(module.plain, *xs), arrays, strided, frozen)
    got = differentiate(lambda *xs: call(module.fused, *xs), arrays, strided, frozen)
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape
        assert np.isfinite(a).all()
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) + floor


@seeded
@given(rows, st.sampled_from([3, 8, 17, 67]), magnitude, flag, st.sampled_from([(), (0,), (1,)]))
def test_rms_norm(n, h, scale, strided, frozen):
    arrays = [normal(n, h, scale=scale), normal(h)]
    assert_twins(rms_norm, lambda f, x, w: f(x, w, 1e-6), arrays, strided, frozen)


@seeded
@given(rows, st.integers(1, 3), width, magnitude, flag)
def test_rope(n, heads, half, scale, strided):
    angles = np.tile(normal(n, half), 2)
    cos, sin = paddle.to_tensor(np.cos(angles)), paddle.to_tensor(np.sin(angles))
    assert_twins(rope, lambda f, x: f(x, cos, sin), [normal(n, heads, 2 * half, scale=scale)], strided)


@seeded
@given(rows, width, st.sampled_from([1e-3, 1.0, 15.0]), flag, flag)
def test_swiglu(n, h, scale, strided, joined):
    arrays = [normal(n, 2 * h, scale=scale)] if joined else [normal(n, h, scale=scale), normal(n, h, seed=1)]
    assert_twins(swiglu, lambda f, *xs: f(*xs), arrays, strided)


def test_swiglu_far_from_zero_where_paddles_own_gradient_overflows():
    gate = np.array([[-1e4, -200, 200, 1e4]], "float32")
    out, d_gate, _ = differentiate(swiglu.fused, [gate, np.ones_like(gate)])
    np.testing.assert_allclose(out, np.maximum(gate, 0), atol=1e-20)
    np.testing.assert_allclose(d_gate, np.where(gate > 0, normal(1, 4, seed=9), 0), atol=1e-20)


@seeded
@given(rows, width, width, magnitude, flag, flag, st.sampled_from([(), (0,), (1,)]))
def test_linear(n, inputs, outputs, scale, strided, bias, frozen):
    arrays = [normal(n, inputs, scale=scale), normal(outputs, inputs, seed=1)]
    if bias:
        arrays.append(normal(outputs))
    assert_twins(linear, lambda f, *xs: f(*xs), arrays, strided, frozen)


@seeded
@given(st.lists(st.sampled_from([0, 0, 1, 5, 40]), min_size=1, max_size=24), width, width, flag)
def test_linear_by_expert(counts, inputs, outputs, strided):
    arrays = [normal(sum(counts), inputs), normal(len(counts), outputs, inputs)]
    assert_twins(linear, lambda f, x, w: f(x, w, None, np.array(counts)), arrays, strided)


def test_linear_adds_into_an_existing_gradient():
    x = normal(5, 3)
    w = paddle.to_tensor(normal(4, 3), stop_gradient=False)
    linear.fused(paddle.to_tensor(x), w).sum().backward()
    address = w.grad.data_ptr()
    linear.fused(paddle.to_tensor(x), w).sum().backward()
    assert w.grad.data_ptr() == address
    np.testing.assert_allclose(w.grad.numpy(), np.tile(2 * x.sum(0), (4, 1)), rtol=1e-5)


@seeded
@given(rows, width, magnitude, flag, st.sampled_from([0.0, 0.3]), st.sampled_from([1.0, 0.22]))
def test_dropout_add(n, h, scale, strided, probability, factor):
    keys = np.random.default_rng(0).integers(2**32, size=n, dtype=np.uint32)
    arrays = [normal(n, h, scale=scale), normal(n, h, seed=1)]
    assert_twins(dropout_add, lambda f, x, r: f(x, r, factor, probability, keys), arrays, strided)


def test_dropout_keeps_the_right_share_without_patterns():
    ones = paddle.ones([500, 400])
    keys = np.arange(500, dtype=np.uint32)
    kept = dropout_add.fused(ones, ones * 0, 1.0, 0.25, keys).numpy() > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.005)
    assert np.abs(np.corrcoef(kept) - np.eye(500)).max() < 0.3


def spans_of(pairs, window=None):
    spans = []
    at = 0
    for prompt, chosen, rejected in pairs:
        fork = at + prompt
        end = fork + chosen + rejected
        spans += [(at, fork, 0, 0), (fork, fork + chosen, at, fork), (fork + chosen, end, at, fork)]
        at = end
    return attention.Segments(np.array(spans), window=window)


length = st.sampled_from([1, 5, 49, 400])


@seeded
@given(
    st.lists(st.tuples(st.sampled_from([0, 3, 390]), length, length), max_size=2),
    st.sampled_from([(1, 1), (6, 2)]),
    st.sampled_from([5, 16]),
    st.sampled_from([1.0, 30.0]),
    flag,
)
def test_attention(pairs, heads, size, scale, strided):
    segments = spans_of(pairs)
    n = segments.tokens
    arrays = [
        normal(n, heads[0], size, scale=scale),
        normal(n, heads[1], size, seed=1),
        normal(n, heads[1], size, seed=2),
    ]
    assert_twins(attention, lambda f, *xs: f(*xs, segments, 0.3), arrays, strided, tolerance=1e-4, floor=1e-4)


@pytest.mark.parametrize(("window", "value_width"), [(None, 3), (1, 8), (7, 8), (48, 11), (385, 8), (500, 3)])
def test_attention_with_a_window_or_narrower_values(window, value_width):
    segments = spans_of([(390, 400, 49), (3, 1, 450), (0, 5, 60)], window)
    n = segments.tokens
    arrays = [normal(n, 4, 8, scale=4.0), normal(n, 2, 8, seed=1), normal(n, 2, value_width, seed=2)]
    assert_twins(attention, lambda f, *xs: f(*xs, segments, 0.3), arrays, False, tolerance=1e-4, floor=1e-4)


@pytest.mark.parametrize("version", [attention.plain, attention.fused])
def test_chosen_takes_up_none_of_rejecteds_window(version):
    zeros = paddle.zeros([9, 1, 9])
    seen = version(zeros, zeros, paddle.eye(9).unsqueeze(1), spans_of([(3, 3, 3)], window=3), 1.0).numpy()[:, 0] > 1e-20
    assert [np.flatnonzero(row).tolist() for row in seen[[3, 6, 7, 8]]] == [[1, 2, 3], [1, 2, 6], [2, 6, 7], [6, 7, 8]]


@pytest.mark.parametrize("version", [attention.plain, attention.fused])
def test_rejected_sees_its_prompt_and_not_chosen_or_another_pair(version):
    segments = spans_of([(2, 2, 2), (1, 1, 1)])
    zeros = paddle.zeros([9, 1, 9])
    identity = paddle.eye(9).unsqueeze(1)
    seen = version(zeros, zeros, identity, segments, 1.0).numpy()[:, 0] > 1e-20
    assert [np.flatnonzero(row).tolist() for row in seen[[3, 5, 8]]] == [[0, 1, 2, 3], [0, 1, 4, 5], [6, 8]]


@seeded
@given(st.sampled_from([0, 1, 9, 1100]), width, st.sampled_from([2, 61, 2500]), st.sampled_from([1.0, 8.0]), flag, flag)
def test_head(n, h, words, scale, strided, freeze):
    rng = np.random.default_rng(0)
    picked = rng.permutation(n + 3)[:n]
    labels = rng.integers(-2, words + 2, n)
    without_peak = paddle.to_tensor([1.0, 1.0, 0.0])

    def call(f, x, w):
        out = f(x, w, picked, labels, 0.5)
        return out * without_peak + out.detach() * (1 - without_peak)

    arrays = [normal(n + 3, h, scale=scale), normal(words, h, seed=1)]
    assert_twins(head, call, arrays, strided, (1,) if freeze else (), tolerance=1e-4)


@seeded
@given(rows, width, st.integers(1, 3), flag, flag, flag)
def test_moe_permute(n, h, copies, strided, weighted, padded):
    groups = np.random.default_rng(n).integers(-1, 5, (n, copies))

    def work(x, order):  # depends on the row, so a wrong order shows
        return (x * paddle.arange(1, x.shape[0] + 1, dtype="float32").unsqueeze(1)).sin() + 1

    def call(f, x, w=None):
        return f(x, groups, w, 5, work, groups.size + 1 if padded else None)

    arrays = [normal(n, h), normal(n, copies, seed=1)] if weighted else [normal(n, h)]
    assert_twins(moe_permute, call, arrays, strided)


@pytest.mark.parametrize("version", [adamw.plain, adamw.fused])
@pytest.mark.parametrize(("size", "scale", "max_norm"), [(1, 1.0, 0.0), (4099, 1e-6, 1.0), (9001, 1e3, 1.0)])
def test_adamw_follows_paddles_optimizer(version, size, scale, max_norm):
    reference = paddle.create_parameter([size], "float32")
    reference.set_value(normal(size))
    clip = paddle.nn.ClipGradByGlobalNorm(max_norm) if max_norm else None
    optimizer = paddle.optimizer.AdamW(1e-2, parameters=[reference], weight_decay=0.1, grad_clip=clip)
    slot = adamw.Slot(paddle.to_tensor(normal(size)), *(paddle.zeros([size]) for _ in range(3)), 0.1)
    for step in (1, 2, 3):
        gradient = paddle.to_tensor(normal(size, scale=scale, seed=step))
        (reference * gradient).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        slot.gradient.add_(gradient)
        norm = version([slot], step, 1e-2, max_norm, lambda squares: sum(squares) ** 0.5)
        assert norm == pytest.approx(float(gradient.norm()), rel=1e-5)
    np.testing.assert_allclose(slot.weight.numpy(), reference.numpy(), atol=2e-6)


ONE = np.array([0])
POISONED = {
    "rms_norm": lambda x: rms_norm.fused(x, paddle.ones([20]), 1e-6),
    "rope": lambda x: rope.fused(x.unsqueeze(1), paddle.ones([3, 20]), paddle.zeros([3, 20])),
    "swiglu": swiglu.fused,
    "linear": lambda x: linear.fused(x, paddle.ones([2, 20])),
    "dropout_add": lambda x: dropout_add.fused(x, paddle.ones([3, 20]), 1.0, 0.99, np.arange(3, dtype=np.uint32)),
    "attention": lambda x: attention.fused(x.unsqueeze(1), *[paddle.ones([3, 1, 20])] * 2, spans_of([(1, 1, 1)]), 1.0),
    "head": lambda x: head.fused(x, paddle.ones([7, 20]), ONE, ONE, 1.0)[:, 1:2],
    "moe_permute": lambda x: moe_permute.fused(x, np.zeros((3, 1), int), None, 1, lambda rows, _: rows),
}


@pytest.mark.parametrize("name", POISONED)
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_nan_in_gives_nan_out(name, nan):
    x = normal(3, 20)
    x[0, 4] = nan
    out = POISONED[name](paddle.to_tensor(x)).numpy()
    assert np.isnan(out[0]).any()
    assert np.isfinite(out[1:]).all()


def test_nan_gradient_reaches_the_norm_and_the_weight():
    slot = adamw.Slot(paddle.ones([3]), paddle.to_tensor([1.0, np.nan, 1.0]), paddle.zeros([3]), paddle.zeros([3]), 0.0)
    assert np.isnan(adamw.fused([slot], 1, 0.1, 1.0, lambda squares: sum(squares) ** 0.5))
    assert np.isnan(slot.weight.numpy()[1])


def test_wrong_shapes_and_types_are_refused_before_compiled_code_runs():
    with pytest.raises(ValueError, match="does not fit"):
        rms_norm.fused(paddle.ones([2, 4]), paddle.ones([5]), 1e-6)
    with pytest.raises(ValueError, match="do not fit"):
        linear.fused(paddle.ones([3, 4]), paddle.ones([2, 5, 4]), None, np.array([1, 5]))
    with pytest.raises(Exception, match="float32"):
        swiglu.fused(paddle.ones([2, 4], "float64"))
