"""Each Triton kernel against its twin, through the `gpu` functions, under Triton's interpreter."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from workbench_kernels import _rows, adamw, dequantise, dropout_add, head, moe_permute, quantise

pytestmark = pytest.mark.usefixtures("interpreted")

dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
# No rows, one element, several tiles down, and several across with a last one that is nearly empty.
shapes = pytest.mark.parametrize(("rows", "width"), [(0, 5), (1, 1), (133, 67), (5, 1027)])
TOLERANCE = {"float32": 1e-5, "bfloat16": 1e-2}


def normal(*shape, scale=1.0, seed=0):
    """Values that bfloat16 holds exactly, so that a twin in float32 can start from the same ones."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) * scale
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def strided(array, dtype="float32"):
    return paddle.to_tensor(array.T.copy()).astype(dtype).T


def differentiate(function, arrays, dtype):
    """The result and each input's gradient. Neither the inputs nor the result's gradient is contiguous."""
    leaves = [strided(array, dtype).detach() for array in arrays]
    for leaf in leaves:
        leaf.stop_gradient = False
    y = function(*leaves)
    gradients = paddle.grad([y], leaves, [strided(normal(*y.shape, seed=9), y.dtype)])
    assert all(gradient.dtype == leaf.dtype for gradient, leaf in zip(gradients, leaves, strict=True))
    return [x.astype("float32").numpy() for x in (y, *gradients)]


def assert_twins(version, twin, arrays, dtype):
    for got, want in zip(differentiate(version, arrays, dtype), differentiate(twin, arrays, "float32"), strict=True):
        assert got.shape == want.shape
        assert np.abs(got - want).max(initial=0) <= TOLERANCE[dtype] * np.abs(want).max(initial=0)


def keys_of(rows):
    return np.random.default_rng(0).integers(2**32, size=rows, dtype=np.uint32)


@dtypes
@shapes
@pytest.mark.parametrize(("scale", "probability"), [(1.0, 0.0), (0.22, 0.0), (0.22, 0.3)])
def test_dropout_add(rows, width, dtype, scale, probability, interpreted):
    def bound(version):
        return lambda x, residual: version(x, residual, scale, probability, keys_of(rows))

    assert_twins(
        bound(dropout_add.gpu), bound(dropout_add.plain), [normal(rows, width), normal(rows, width, seed=1)], dtype
    )
    assert bool(interpreted) == bool(rows)


@pytest.mark.parametrize("probability", [1e-3, 0.5, 0.9])  # thresholds on both sides of an int32's range
def test_the_mask_is_the_cpus(probability):
    ones = paddle.ones([40, 1100])
    got, want = (
        version(ones, ones * 0, 1.0, probability, keys_of(40)) for version in (dropout_add.gpu, dropout_add.fused)
    )
    np.testing.assert_array_equal(got.numpy(), want.numpy())


@dtypes
@pytest.mark.parametrize(("targets", "words", "scale"), [(0, 7, 1), (1, 2, 1), (11, 61, 1), (3, 4099, 1), (5, 37, 64)])
def test_head(targets, words, scale, dtype, monkeypatch, narrow_products, interpreted):
    monkeypatch.setattr(head, "TOKENS", 11 if dtype == "bfloat16" else 4)  # a CPU cannot add up chunks in bfloat16
    rows = np.random.default_rng(0).permutation(targets + 3)[:targets]
    labels = np.resize([words - 1, -1, 0, words, words // 2], targets)
    # Small whole numbers, whose logits bfloat16 holds exactly.
    x = np.sign(normal(targets + 3, 5)) * scale
    weight = np.rint(normal(words, 5, seed=1) * 2)
    without_peak = paddle.to_tensor([1.0, 1.0, 0.0])

    def version(x, weight):
        out = head.gpu(x, weight, rows, labels, 0.5).astype("float32")
        return out * without_peak + out.detach() * (1 - without_peak)

    monkeypatch.setitem(TOLERANCE, "float32", 1e-4)
    monkeypatch.setattr(paddle, "gather", widening(paddle.gather))
    assert_twins(version, lambda x, weight: head.plain(x, weight, rows, labels, 0.5), [x, weight], dtype)
    assert set(interpreted) == ({"_summarise", "_differentiate"} if targets else set())


def widening(gather):
    """On a CPU, its backward takes no bfloat16."""
    return lambda x, index: gather(x.astype("float32"), index).astype(x.dtype)


def test_a_nan_stays_in_its_row_of_the_head():
    x = normal(3, 5)
    x[0, 4] = np.nan
    out = head.gpu(paddle.to_tensor(x), paddle.ones([7, 5]), np.arange(3), np.arange(3), 1.0).numpy()
    assert np.isnan(out[0, 1]) and np.isfinite(out[1:]).all()


@pytest.mark.parametrize(("scale", "max_norm"), [(1.0, 0.0), (1e-6, 1.0), (1e3, 1.0)])
def test_adamw(scale, max_norm, interpreted):
    """Its state is float32 in any run."""

    def train(version):
        sizes = {1: 0.1, 4099: 0.0, 77: 0.1}  # with their decays
        slots = [
            adamw.Slot(paddle.to_tensor(normal(n)), *(paddle.zeros([n]) for _ in range(3)), sizes[n]) for n in sizes
        ]
        squares = []
        for step in (1, 2, 3):
            for slot in slots:
                slot.gradient.add_(paddle.to_tensor(normal(*slot.weight.shape, scale=scale * step, seed=step)))
            version(slots, step, 1e-2, max_norm, lambda own: squares.extend(own) or sum(own) ** 0.5)
        return [np.array(squares), *(tensor.numpy() for slot in slots for tensor in slot[:4])]

    for got, want in zip(train(adamw.gpu), train(adamw.plain), strict=True):
        assert np.abs(got - want).max() <= 3e-5 * np.abs(want).max()
    assert set(interpreted) == {"_square", "_update"}


def test_adamw_of_nothing(interpreted):
    for slots in ([], [adamw.Slot(*(paddle.zeros([0]) for _ in range(4)), 0.1)]):
        assert adamw.gpu(slots, 1, 1e-2, 1.0, sum) == 0
    assert not interpreted


def assert_same_bytes(x, dtype="float32"):
    packed = quantise.gpu(strided(x, dtype))
    for on_cpu in (quantise.fused, quantise.plain):
        np.testing.assert_array_equal(packed.numpy(), on_cpu(paddle.to_tensor(x)).numpy())
    got, want = (version(packed, x.shape[1]).numpy() for version in (dequantise.gpu, dequantise.plain))
    np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32))


@dtypes
@shapes
@pytest.mark.parametrize("scale", [0, 2.0**-110, 1, 2.0**60])
def test_float8_has_the_cpus_bytes(rows, width, scale, dtype, interpreted):
    spread = np.float32(2) ** -(np.arange(width, dtype=np.float32) % 16)  # down to where E4M3 is subnormal
    assert_same_bytes(normal(rows, width) * np.float32(scale) * (spread if scale >= 1 else 1), dtype)
    assert interpreted == (["_quantise", "_dequantise"] if rows else [])


def test_every_byte_is_read_as_on_the_cpu():
    row = np.concatenate([np.arange(256, dtype=np.uint8), np.float32([1, 3]).view(np.uint8)])
    got, want = (version(paddle.to_tensor(row[None]), 256).numpy() for version in (dequantise.gpu, dequantise.fused))
    np.testing.assert_array_equal(got, want)


@pytest.mark.slow
@dtypes
@shapes
@pytest.mark.parametrize(("copies", "capacity"), [(1, None), (3, None), (3, 150)])
def test_the_permute(rows, width, copies, capacity, dtype, interpreted):
    groups = np.random.default_rng(rows).integers(-1, 5, (rows, copies))
    order = moe_permute.sort(groups, 5, capacity)
    by_row = normal(len(order.token), 1)

    def work(x, _):  # depends on the row, so a wrong order shows
        return (x.astype("float32") * paddle.to_tensor(by_row)).astype(x.dtype)

    def version(x, weights):
        return moe_permute.gpu(x, groups, weights, 5, work, capacity)

    x, weights = normal(rows, width), normal(rows, copies, seed=1)
    factors = np.append(by_row, 0)[order.row]  # [rows, copies] what `work` multiplies each copy by
    g = normal(rows, width, seed=9)
    total = (weights * factors).sum(axis=1, keepdims=True)
    wanted = [total * x, total * g, factors * (x * g).sum(axis=1, keepdims=True)]
    for got, want in zip(differentiate(version, [x, weights], dtype), wanted, strict=True):
        assert got.shape == want.shape
        assert np.abs(got - want).max(initial=0) <= TOLERANCE[dtype] * np.abs(want).max(initial=0)
    assert set(interpreted) == ({"_sum", "_dot"} if rows else {"_sum"} if capacity else set())
    if rows:
        assert_twins(version, lambda x, w: moe_permute.plain(x, groups, w, 5, work, capacity), [x, weights], dtype)


def test_copies_are_added_in_their_order_and_in_float32():
    y = paddle.to_tensor([[2.0**24], [1.0], [-(2.0**24)], [256.0], [-256.0]]).astype("bfloat16")
    places = paddle.to_tensor([[0, 1, 2], [0, 2, 1], [3, 1, 4]])
    assert _rows.sum_rows(y, places, None).astype("float32").numpy().ravel().tolist() == [0, 1, 1]


def test_a_missing_copy_is_zero_whatever_its_weight():
    nothing = paddle.full([2, 2], -1, "int32")
    nan = paddle.full([2, 2], np.nan)
    for y in (paddle.ones([3, 2]), paddle.ones([0, 2])):
        assert not _rows.sum_rows(y, nothing, nan).numpy().any()
        assert not _rows.dot_rows(y, nothing, nan).numpy().any()
        assert not _rows.gather_rows(y, nothing[0], nan[0]).numpy().any()


def test_offsets_beyond_32_bits(tmp_path):
    """In a file that is nearly all hole."""
    x = np.memmap(tmp_path / "rows", np.uint16, "w+", shape=(2**21 + 1, 1024))
    x[-1] = np.arange(1024).astype(ml_dtypes.bfloat16).view(np.uint16)
    large = paddle.base.core.eager.Tensor(value=x, place=paddle.CPUPlace(), zero_copy=True)
    last = paddle.to_tensor([len(x) - 1], "int32")
    np.testing.assert_array_equal(_rows.gather_rows(large, last, None).numpy()[0], x[-1])
    assert float(_rows.dot_rows(large, last[None], paddle.eye(1024)[7:8])) == 7


def test_wrong_shapes_are_refused_before_a_launch(interpreted):
    x = paddle.ones([2, 4])
    index = paddle.zeros([2, 3], "int32")
    for call in (
        lambda: _rows.gather_rows(x, index[0], x[0]),
        lambda: _rows.sum_rows(x, index, x),
        lambda: _rows.dot_rows(x, index, x[:1]),
        lambda: dropout_add.gpu(x, x, 1.0, 0.5, keys_of(3)),
        lambda: head.gpu(x, x, np.arange(2), np.arange(1), 1.0),
        lambda: dequantise.gpu(x.astype("uint8"), 4),
        lambda: adamw.gpu([adamw.Slot(x[0], x[0], x[0], x[0, :2], 0.0)], 1, 0.1, 1.0, sum),
    ):
        with pytest.raises(ValueError):
            call()
    assert not interpreted
