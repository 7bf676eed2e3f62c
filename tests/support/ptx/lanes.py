"""The threads of many blocks as the lanes of NumPy arrays.

A register is an array that broadcasts to [blocks, threads]. What all blocks or all threads share is so worked out once.
"""

from functools import cache

import numpy as np
from ml_dtypes import bfloat16

WARP = 32
BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
POISON = -1  # the bits of a register that nothing wrote, a NaN as a float. LLVM does move undefined values about

_ELEMENTS = {
    **{f"{kind}{8 * size}": np.dtype(f"{code}{size}") for kind, code in ("bu", "uu", "si") for size in BITS},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(bfloat16),
}
DTYPES = _ELEMENTS | {f"{name}x2": _ELEMENTS[name] for name in ("s16", "u16", "f16", "bf16")}
"""Of each PTX type's elements. A packed pair, such as f16x2, is read and written with a last axis of two."""

SIZES = {name: dtype.itemsize * (1 + name.endswith("x2")) for name, dtype in DTYPES.items()}


def uniform(value, size):
    """The same bits in every lane."""
    return np.array([[int(value) % 2 ** (8 * size)]], BITS[size])


@cache
def _constant(text, size):
    if text[0] not in "-0123456789":
        return uniform(POISON, size)
    return uniform(int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0), size)


class Lanes:
    def __init__(self, blocks, threads, registers, register_bytes, memories, clock):
        self.blocks = blocks  # their numbers in the launch
        self.threads = threads  # in a block
        self.registers = registers  # unsigned bits, or bools
        self.register_bytes = register_bytes
        self.memories = memories  # by state space
        self.clock = clock
        self.enabled = None  # a mask of the lanes that the present instruction applies to; None for all

    @property
    def shape(self):
        return len(self.blocks), self.threads

    def keep_blocks(self, chosen):
        self.blocks = self.blocks[chosen]
        self.registers = {name: x if len(x) == 1 else x[chosen] for name, x in self.registers.items()}

    def read(self, operand, kind):
        if operand[0] == "!":
            return ~self.read(operand[1:], kind)
        bits = self.registers.get(operand)
        if kind == "pred":
            return _constant(operand, 4) != 0 if bits is None else bits
        size = SIZES[kind]
        bits = _constant(operand, size) if bits is None else bits.astype(BITS[size], copy=False)
        return (bits[..., None] if kind.endswith("x2") else bits).view(DTYPES[kind])

    def write(self, operand, kind, value):
        """A register that is wider than `kind` is filled up with the sign of a signed value, and else with zeros."""
        if operand == "_":
            return
        if kind != "pred":
            value = value.astype(DTYPES[kind], copy=False)
            if kind.endswith("x2"):
                value = np.ascontiguousarray(value).view(BITS[SIZES[kind]])[..., 0]
            size = self.register_bytes[operand]
            value = value.view(BITS[size]) if value.itemsize == size else value.astype(BITS[size])
        if self.enabled is not None and operand in self.registers:
            value = np.where(self.enabled, value, self.registers[operand])
        self.registers[operand] = value

    def gather(self, value):
        """The enabled lanes' values, in one row."""
        everywhere = np.broadcast_to(value, self.shape)
        return everywhere.ravel() if self.enabled is None else everywhere[np.broadcast_to(self.enabled, self.shape)]

    def scatter(self, row):
        """The reverse of `gather`."""
        if self.enabled is None:
            return row.reshape(self.shape)
        everywhere = np.full(self.shape, uniform(POISON, row.itemsize).view(row.dtype))
        everywhere[np.broadcast_to(self.enabled, self.shape)] = row
        return everywhere

    def thread_numbers(self):
        """Those of the enabled lanes, counted through the whole launch."""
        return self.gather(self.blocks[:, None] * self.threads + np.arange(self.threads, dtype=np.int32))
