"""Global and shared memory, which check every access.

An access is a row of addresses, one for each enabled lane. Its contents are [lanes, width] bytes. What was written,
and by whom, is kept for each cell: as many bytes as the kernel's narrowest access.
"""

from functools import cached_property

import numpy as np

from tests.support.ptx.program import Fault
from tests.support.ptx.races import Accesses

WIDEST = 16  # bytes in one access
SHARED_BASE = 1024  # so that a null address is out of bounds
BUFFER_BITS = 40  # buffers lie so far apart that no offset from one reaches another


def _padded(size):
    return -(-size // WIDEST) * WIDEST


class Memory:
    def __init__(self, size, cell, clock):
        self.cell = cell
        self.clock = clock
        self.contents = np.full(size, 0xAB, np.uint8)
        self.written = np.zeros(size // cell, bool)
        self.reads, self.writes, self.atomics = (Accesses(size // cell, clock) for _ in range(3))
        self.writable_from = 0
        self.complete_inputs = False  # whether all before `writable_from` is written

    def locate(self, lanes, addresses, width):
        """Places in `contents`, and whether each access is in bounds."""
        raise NotImplementedError

    def horizon(self, lanes):
        """A time up to which every access to this memory comes before what these lanes do now."""
        raise NotImplementedError

    def describe(self, address):
        raise NotImplementedError

    def count(self, addresses, width, loads, stores):
        """Only global memory's traffic is counted."""

    def load(self, lanes, addresses, width):
        access = _Access(self, lanes, addresses, width)
        self.count(addresses, width, loads=True, stores=False)
        if access.places.max() >= self.writable_from:
            access.require_written()
            access.require_after(self.writes, "a write")
            access.require_after(self.atomics, "an atomic")
            access.record(self.reads)
        elif not self.complete_inputs:
            access.require_written()
        return access.contents()

    def store(self, lanes, addresses, contents):
        """Threads may race to store the same bytes, as Triton's do where several hold one element."""
        access = _Access(self, lanes, addresses, contents.shape[1])
        self.count(addresses, access.width, loads=False, stores=True)
        access.require_writable()
        changes = access.differs_from(contents)
        access.require_after(self.writes, "a write", changes)
        access.require_after(self.reads, "a read", changes)
        access.require_after(self.atomics, "an atomic")
        access.replace(contents)
        access.refuse(access.differs_from(contents), "Race with another thread's write in the same instruction")
        access.record(self.writes)
        self.written[access.cells] = True

    def update(self, lanes, addresses, dtype, function, *operands):
        """Atomically. Returns what each lane found; lanes with one address take their turns from the lowest."""
        access = _Access(self, lanes, addresses, dtype.itemsize)
        self.count(addresses, access.width, loads=True, stores=True)
        access.require_writable()
        access.require_written()
        access.require_after(self.writes, "a write")
        access.require_after(self.reads, "a read")
        access.record(self.atomics)
        values, indices = self.contents.view(dtype), access.places // dtype.itemsize
        order = np.argsort(indices, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(indices[order], indices[order])
        found = np.empty(len(order), dtype)
        for chosen in np.split(order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1]):
            found[chosen] = values[indices[chosen]]
            values[indices[chosen]] = function(found[chosen], *(operand[chosen] for operand in operands))
        return found


class _Access:
    """One instruction's accesses, once they are known to be aligned and in bounds."""

    def __init__(self, memory, lanes, addresses, width):
        self.memory, self.lanes, self.addresses, self.width = memory, lanes, addresses, width
        self.refuse(addresses & width - 1, f"Misaligned access of {width} bytes")
        self.places, inside = memory.locate(lanes, addresses, width)
        self.refuse(~inside, f"Out-of-bounds access of {width} bytes")
        self._rows = memory.contents.view(f"V{width}")

    @cached_property
    def cells(self):
        return (self.places[:, None] // self.memory.cell + np.arange(self.width // self.memory.cell)).ravel()

    @cached_property
    def threads(self):
        """For each of `cells`."""
        return np.repeat(self.lanes.thread_numbers(), self.width // self.memory.cell)

    def contents(self):
        return self._rows.take(self.places // self.width).view(np.uint8).reshape(-1, self.width)

    def replace(self, contents):
        self._rows[self.places // self.width] = contents.view(self._rows.dtype)[:, 0]

    def differs_from(self, contents):
        """For each of `cells`."""
        cell = f"u{self.memory.cell}"
        return (self.contents().view(cell) != contents.view(cell)).ravel()

    def record(self, accesses):
        accesses.record(self.cells, self.threads, self.memory.horizon(self.lanes))

    def require_written(self):
        self.refuse(~self.memory.written[self.cells], "Read of what nothing wrote")

    def require_writable(self):
        self.refuse(self.places < self.memory.writable_from, "Write to an input")

    def require_after(self, accesses, kind, where=True):
        unordered = accesses.unordered(self.cells, self.threads, self.memory.horizon(self.lanes))
        self.refuse(unordered & where, f"Race with {kind} by another thread")

    def refuse(self, wrong, problem):
        """`wrong` is for each lane, or for each cell."""
        if wrong.any():
            lane = np.flatnonzero(wrong)[0] * len(self.addresses) // len(wrong)
            block, thread = divmod(self.lanes.thread_numbers()[lane], self.lanes.threads)
            place = self.memory.describe(int(self.addresses[lane]))
            raise Fault(f"{problem}, at {place}, by thread {thread} of block {block}.")


class SharedMemory(Memory):
    """That of a run of blocks, one after the other."""

    def __init__(self, blocks, size, cell, clock):
        super().__init__(len(blocks) * _padded(size), cell, clock)
        self._first_block, self._size = blocks[0], size

    def locate(self, lanes, addresses, width):
        offsets = addresses - SHARED_BASE
        starts = lanes.gather((lanes.blocks[:, None] - self._first_block) * _padded(self._size))
        return starts + offsets, (offsets >= 0) & (offsets + width <= self._size)

    def horizon(self, lanes):
        return self.clock.block_barriers[lanes.blocks].min()

    def describe(self, address):
        return f"byte {address - SHARED_BASE} of {self._size} in shared memory"


class GlobalMemory(Memory):
    """Copies of a launch's arrays. The masked elements of a masked array are those that nothing has written."""

    def __init__(self, inputs, outputs, cell, clock):
        arrays = [*inputs, *outputs]
        starts = np.cumsum([0, *(_padded(array.nbytes) for array in arrays)])
        super().__init__(starts[-1], cell, clock)
        self.pointers = [number << BUFFER_BITS for number in range(1, len(arrays) + 1)]
        self.writable_from = starts[len(inputs)]
        self.complete_inputs = not any(map(np.ma.is_masked, inputs))
        self._names = [f"input {n}" for n in range(len(inputs))] + [f"output {n}" for n in range(len(outputs))]
        self._outputs = list(zip(outputs, starts[len(inputs) :], strict=False))
        # By buffer number. Those before the first and after the last are empty.
        self._starts = np.array([0, *starts])
        self._sizes = np.array([0, *(array.nbytes for array in arrays), 0])
        self.loaded_bytes = np.zeros(len(arrays), np.int64)  # from each
        self.stored_bytes = 0
        for array, start in zip(arrays, starts, strict=False):
            unwritten = np.ma.getmaskarray(array).ravel()
            if not unwritten.all():
                self._view(array, start)[...] = np.ma.getdata(array)
                missing = np.flatnonzero(unwritten)[:, None] * array.itemsize + np.arange(0, array.itemsize, cell)
                self.written[start // cell : (start + _padded(array.nbytes)) // cell] = True
                self.written[(start + missing) // cell] = False

    def _view(self, array, start):
        return self.contents[start : start + array.nbytes].view(array.dtype).reshape(array.shape)

    def copy_to_outputs(self):
        for array, start in self._outputs:
            array[...] = self._view(array, start)
            written = self.written[start // self.cell : -(-(start + array.nbytes) // self.cell)]
            if not written.all():
                by_byte = np.repeat(written, self.cell)[: array.nbytes]
                array[~by_byte.reshape(*array.shape, array.itemsize).all(-1)] = np.ma.masked

    def count(self, addresses, width, loads, stores):
        if loads:
            self.loaded_bytes += width * np.bincount(addresses >> BUFFER_BITS, minlength=len(self.pointers) + 1)[1:]
        self.stored_bytes += stores * width * len(addresses)

    def locate(self, lanes, addresses, width):
        buffers, offsets = addresses >> BUFFER_BITS, addresses & 2**BUFFER_BITS - 1
        inside = offsets + width <= self._sizes.take(buffers, mode="clip")
        return self._starts.take(buffers, mode="clip") + offsets, inside

    def horizon(self, lanes):
        return 0

    def describe(self, address):
        number = round(address / 2**BUFFER_BITS)
        if not 1 <= number <= len(self._names):
            return f"the address {address:#x}"
        return f"byte {address - (number << BUFFER_BITS)} of {self._sizes[number]} in {self._names[number - 1]}"
