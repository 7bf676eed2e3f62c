"""Sorting by counting, which both proposal selection and NMS use."""

import triton
import triton.language as tl


@triton.jit
def rank_among(
    values: tl.tensor, count: tl.tensor, own: tl.tensor, positions: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """How many of `values[:count]` come before each of `own`: the larger ones, and the equal ones that stand earlier.

    It is quadratic, but every row is independent, so a few thousand values spread over the whole GPU in one launch.
    """
    ahead = tl.zeros([ROWS, COLUMNS], tl.int32)
    for start in range(0, count, COLUMNS):
        columns = (start + tl.arange(0, COLUMNS))[None, :]
        others = tl.load(values + columns, columns < count, other=0)
        before = (others > own[:, None]) | ((others == own[:, None]) & (columns < positions[:, None]))
        ahead += (before & (columns < count)).to(tl.int32)
    return tl.sum(ahead, 1)
