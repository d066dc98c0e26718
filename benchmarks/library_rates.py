"""Prints as JSON each library's FLOP/s on large float32 matrices and all cores, in tries that take turns."""

import functools
import json

from workbench.machine import cores
from workbench.worker import process

process.prepare(threads=cores())

import numpy as np  # noqa: E402
import paddle  # noqa: E402

from workbench.worker.kernel_timing import seconds, squaring  # noqa: E402
from workbench_kernels import _routines  # noqa: E402

SIZE = 3072
x = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
products = {f"{name} in bands": squaring(_routines.load(name), x) for name in _routines.installed()}
products["Paddle's matmul"] = functools.partial(paddle.matmul, *[paddle.to_tensor(x)] * 2)
products["NumPy's matmul"] = functools.partial(np.matmul, x, x.copy())
tries = [[2 * SIZE**3 / seconds(product) for product in products.values()] for _ in range(6)]
print(json.dumps(dict(zip(products, np.transpose(tries[1:]).tolist(), strict=True))))
