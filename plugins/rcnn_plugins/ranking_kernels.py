"""Sorting by counting, which proposal selection, NMS and ROIAlign all use."""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**31))


@triton.jit
def sort_keys(values: tl.tensor) -> tl.tensor:
    """int32 in the order of the values. Those of a float type are compared as FP32, and -0 ties with 0."""
    if values.dtype.is_floating():
        bits = tl.where(values == 0, 0, values.to(tl.float32).to(tl.int32, bitcast=True))
        values = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return values


@triton.jit
def packed(keys: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """One int64 that is larger for a larger key, and among equal keys for an earlier position."""
    return (keys.to(tl.int64) << 32) | (0x7FFFFFFF - positions).to(tl.uint32).to(tl.int64)


@triton.jit
def count_ahead(keys: tl.tensor, columns: tl.tensor, count: tl.tensor, own: tl.tensor) -> tl.tensor:
    """[rows, columns]: 1 where the key at that column comes before the row's own packed key."""
    return (packed(tl.where(columns < count, keys, LOWEST_KEY), columns) > own[:, None]).to(tl.int32)


@triton.jit
def rank_among(
    values: tl.tensor, count: tl.tensor, own: tl.tensor, positions: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """How many of `values[:count]` come before each of `own`: the larger ones, and the equal ones that stand earlier.

    It is quadratic, but every row is independent, so a few thousand values spread over the whole GPU in one launch.
    """
    own = packed(sort_keys(own), positions)
    ahead = tl.zeros([ROWS, COLUMNS], tl.int32)
    for start in range(0, count, COLUMNS):
        columns = (start + tl.arange(0, COLUMNS))[None, :]
        ahead += count_ahead(sort_keys(tl.load(values + columns, columns < count, other=0)), columns, count, own)
    return tl.sum(ahead, 1)
