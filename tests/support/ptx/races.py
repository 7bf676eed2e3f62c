"""Which accesses to memory a GPU is sure to make before which others.

One thread's accesses are in order. Those of two threads are only if a barrier for both lies between them, so never
across blocks. Atomics and fences order nothing here: a kernel that passes data by them is reported as racing.
"""

import numpy as np

from tests.support.ptx.lanes import WARP


class Clock:
    """Counts a launch's steps, and knows at which one each block and each warp last passed a barrier."""

    def __init__(self, blocks, threads):
        self.now = 0
        self.threads = threads
        self.block_barriers = np.zeros(blocks, np.int32)
        self.warp_barriers = np.zeros(blocks * threads // WARP, np.int32)

    def synchronize_blocks(self, blocks):
        self.block_barriers[blocks] = self.now

    def synchronize_warps(self, warps):
        self.warp_barriers[warps] = self.now


class Accesses:
    """For each cell of a memory, its latest accesses of one kind: when, and the lowest and highest thread among them.

    Those two tell whether all were by one thread, one warp or one block, which is all that ordering depends on.
    """

    def __init__(self, cells, clock):
        self._clock = clock
        self._time, self._lowest, self._highest = np.zeros((3, cells), np.int32)
        self._latest = 0

    def unordered(self, cells, threads, horizon):
        """Whether each thread may reach its cell before those accesses. All up to the time `horizon` come first."""
        if self._latest <= horizon or (time := self._time[cells]).max() <= horizon:
            return np.zeros(len(cells), bool)
        clock, lowest, highest = self._clock, self._lowest[cells], self._highest[cells]

        def within(size):
            return (lowest // size == threads // size) & (highest // size == threads // size)

        ordered = (time == 0) | within(1)
        ordered |= within(WARP) & (time < clock.warp_barriers[threads // WARP])
        ordered |= within(clock.threads) & (time < clock.block_barriers[threads // clock.threads])
        return ~ordered

    def record(self, cells, threads, horizon):
        """An access that comes before one of these can be forgotten: whatever follows these follows it too."""
        superseded = ~self.unordered(cells, threads, horizon)
        self._lowest[cells[superseded]] = self._highest[cells[superseded]] = threads[superseded]
        np.minimum.at(self._lowest, cells, threads)
        np.maximum.at(self._highest, cells, threads)
        self._time[cells] = self._latest = self._clock.now
