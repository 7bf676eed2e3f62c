"""Kernels that make Triton write the PTX of many kinds of work. Each takes N x N values, and fills rows of N x N."""

import triton
import triton.language as tl

from rcnn_plugins.plugin import Launch, Plugin, Spec
from rcnn_plugins.ptx import compile_ptx

SIDE = 32
N = tl.constexpr(SIDE)


@triton.jit
def square():
    return tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]


@triton.jit
def store_rows(results, rows):
    for index in tl.static_range(len(rows)):
        tl.store(results + index * N * N + square(), tl.broadcast_to(rows[index], (N, N)))


@triton.jit
def integers(first, second, results):
    a, b = tl.load(first + square()), tl.load(second + square())
    store_rows(
        results, (a * b, a // b, a % b, a // 49, a >> (b & 7), a << 9 | a >> 20 & 63, tl.abs(a), tl.minimum(a, b))
    )


@triton.jit
def floats(first, second, results):
    a, b = tl.load(first + square()), tl.load(second + square())
    wide = a.to(tl.float32)
    exact = a * b + a, tl.maximum(a, b), tl.where(a < b, -a, tl.abs(b)), tl.floor(wide), wide.to(tl.int32)
    store_rows(results, exact + (tl.sqrt(tl.abs(wide)), tl.exp(wide), wide / b))  # noqa: RUF005 (Triton has no *)


@triton.jit
def collectives(first, second, results):
    a, b = tl.load(first + square()), tl.load(second + square())
    reductions = tl.sum(a, 0)[None, :], tl.max(a, 1)[:, None], tl.argmin(a, 1)[:, None], tl.min(b)
    store_rows(results, reductions + (tl.cumsum(a, 0), tl.cumsum(b, 1, reverse=True), tl.trans(a), tl.sort(b, 1)))  # noqa: RUF005


@triton.jit
def atomics(first, second, results):
    a, b = tl.load(first + square()), tl.load(second + square())
    tl.atomic_add(results + square() % (4 * N), a, sem="relaxed")
    tl.atomic_max(results + N * N + square() % 3, b)
    tl.store(results + 2 * N * N + tl.arange(0, N), tl.histogram(tl.ravel(a.to(tl.int32) & N - 1), N))


def compiled(name, dtype, architecture):
    """Call it where Triton does not interpret."""
    spec = Spec((), dtype)
    plugin = Plugin(name, globals()[name], plan=None, inputs=2, outputs=1)
    return compile_ptx(plugin, [spec, spec], Launch([spec], (1, 1, 1), {}), architecture)
