"""One launch of a kernel: its blocks in batches, each batch stepping through the program together."""

import math
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from tests.support.ptx import arithmetic, transfers, warps  # noqa: F401 (they fill the table)
from tests.support.ptx.lanes import WARP, Lanes, uniform
from tests.support.ptx.memory import SHARED_BASE, GlobalMemory, SharedMemory
from tests.support.ptx.program import JUMPS, Fault, parse
from tests.support.ptx.races import Clock
from tests.support.ptx.table import step_for

BATCH_THREADS = 2**15  # enough to hide Python's cost for each instruction, and few enough to stay in the cache
MAX_GRID = (2**31 - 1, 65535, 65535)
EVERY_LANE = np.ones((1, 1), bool)


@dataclass(frozen=True)
class Counts:
    instructions: int  # PTX instructions, once for each warp that reaches them, even if their predicate is false
    # Bytes of global memory, as the threads ask for them: caches play no part.
    loaded_from: tuple[int, ...]  # each input, and then each output
    stored_bytes: int

    @property
    def loaded_bytes(self):
        return sum(self.loaded_from)


def run_kernel(ptx, grid, inputs, scalars, outputs):
    """Run `ptx`, which has the `text`, `threads` and `shared_bytes` of a `rcnn_plugins.ptx.Ptx`. Returns its `Counts`.

    The arguments are TensorRT's: pointers to `inputs`, int32 `scalars`, and pointers to `outputs`, which it fills. An
    array's memory is in the order of its axes. A masked element is one that nothing wrote: make an output with
    `np.ma.masked_all`, and pass it on to the next kernel as it is.
    """
    program, steps = _decoded(ptx.text)
    sizes = [8] * len(inputs) + [4] * len(scalars) + [8] * len(outputs)
    if sizes != list(program.parameters.values()):
        raise Fault(f"{program.entry} takes arguments of {list(program.parameters.values())} bytes, not {sizes}.")
    if program.threads not in (None, ptx.threads) or ptx.threads % WARP:
        raise Fault(f"{program.entry} cannot run in blocks of {ptx.threads} threads.")
    if not all(1 <= side <= most for side, most in zip(grid, MAX_GRID, strict=True)):
        raise Fault(f"CUDA refuses the grid {grid} of {program.entry}.")

    def cell(space):
        return min([8, *(step.width for step in steps if step and step.space == space)])

    count, at_once = math.prod(grid), BATCH_THREADS // ptx.threads
    clock = Clock(count, ptx.threads)
    memory = GlobalMemory(inputs, outputs, cell("global"), clock)
    arguments = [*memory.pointers[: len(inputs)], *scalars, *memory.pointers[len(inputs) :]]
    symbols = {name: uniform(x, size) for name, x, size in zip(program.parameters, arguments, sizes, strict=True)}
    symbols |= dict.fromkeys(program.shared_symbols, uniform(SHARED_BASE, 4))
    instructions = 0
    for first in range(0, count, at_once):
        blocks = np.arange(first, min(first + at_once, count), dtype=np.int32)
        memories = {"global": memory, "shared": SharedMemory(blocks, ptx.shared_bytes, cell("shared"), clock)}
        registers = symbols | _special_registers(blocks, grid, ptx.threads)
        lanes = Lanes(blocks, ptx.threads, registers, program.register_bytes, memories, clock)
        with np.errstate(all="ignore"):
            instructions += _Batch(program, steps, lanes).run()
    memory.copy_to_outputs()
    return Counts(int(instructions), tuple(memory.loaded_bytes.tolist()), memory.stored_bytes)


@lru_cache(64)
def _decoded(text):
    """Every instruction is looked up, so an unknown one fails even where no thread would reach it."""
    program = parse(text)
    steps = [None if each.opcode in JUMPS else step_for(each.opcode) for each in program.instructions]
    known = {*program.register_bytes, *program.predicates, *_special_registers(np.zeros(1, int), (1, 1, 1), WARP)}
    for instruction in program.instructions:
        if unknown := set(instruction.registers) - known:
            raise Fault(f"Unknown register {unknown.pop()} in `{instruction.text}`.")
    return program, steps


def _special_registers(blocks, grid, threads):
    thread = np.arange(threads, dtype=np.uint32)[None]
    registers = {"%tid.x": thread, "%laneid": thread % WARP, "%ntid.x": uniform(threads, 4)}
    for axis, index, side in zip("xyz", np.unravel_index(blocks, grid, order="F"), grid, strict=True):
        registers |= {f"%ctaid.{axis}": index[:, None].astype(np.uint32), f"%nctaid.{axis}": uniform(side, 4)}
    return registers


class _Batch:
    """Blocks that step through the program together.

    Where their threads part ways, those that are furthest behind run while the others wait, so that they meet again.
    """

    def __init__(self, program, steps, lanes):
        self.program, self.steps, self.lanes = program, steps, lanes
        self.executed = 0  # instructions, by warps
        self.place = 0  # of the next instruction; None when all threads have returned
        self.active = None  # a mask of the lanes that are there; None for all
        self.waiting = {}  # masks of the other lanes, by their place
        self.stalled = set()  # the places where lanes wait for the rest of their warp or block

    def run(self):
        while self.place is not None:
            instruction, step = self.program.instructions[self.place], self.steps[self.place]
            try:
                if self.place in self.waiting:
                    self._wait(self.place, self.active)
                    self._resume(self.place)
                if step and step.together and self._lacks_threads(step.together):
                    self._stall()
                    continue
                self.executed += self._active_warps()
                self.lanes.clock.now += 1
                guard = self.lanes.read(instruction.guard, "pred") if instruction.guard else None
                if step:
                    self._execute(instruction, step, guard)
                else:
                    self._jump(instruction, guard)
            except Fault as fault:
                raise Fault(f"{fault} In {self.program.entry}: `{instruction.text}`") from None
        return self.executed

    def _active_warps(self):
        if self.active is None:
            return math.prod(self.lanes.shape) // WARP
        if self.active.shape[1] == 1:
            return np.count_nonzero(self.active) * self.lanes.threads // WARP
        return np.count_nonzero(self._by("warp", self.active).any(1))

    def _by(self, group, mask):
        """A row for each warp, or for each block."""
        return np.broadcast_to(mask, self.lanes.shape).reshape(-1, WARP if group == "warp" else self.lanes.threads)

    def _execute(self, instruction, step, guard):
        enabled = guard if self.active is None else self.active if guard is None else self.active & guard
        self.lanes.enabled = None if enabled is None or enabled.all() else enabled
        if step.together and self.lanes.enabled is not None:
            groups = self._by(step.together, enabled)
            if (groups.any(1) != groups.all(1)).any():
                raise Fault(f"Only part of a {step.together} takes part.")
        if self.lanes.enabled is None or enabled.any():
            step.run(self.lanes, *instruction.operands)
        if not self.stalled:  # or lanes that stalled in this basic block might still need them
            for name in instruction.last_uses:
                self.lanes.registers.pop(name, None)
        self.place += 1

    def _jump(self, instruction, guard):
        target = self.program.labels[instruction.operands[0]] if instruction.operands else None
        active = EVERY_LANE if self.active is None else self.active
        taken = EVERY_LANE if guard is None else guard
        if (taken == taken[:, :1]).all():
            taken = taken[:, :1]  # a mask of whole blocks, which leaves registers in their smallest shapes
            if self.active is None and target and self.program.instructions[target].text == "ret" and not taken.all():
                # Most blocks of a grid may have no work. They leave the batch, and cost nothing more.
                self.executed += int(self._by("warp", taken)[:, 0].sum())
                self.lanes.keep_blocks(~np.broadcast_to(taken[:, 0], len(self.lanes.blocks)))
                self.place += 1
                return
        self._wait(self.place + 1, active & ~taken)
        if target is not None:
            self._wait(target, active & taken)
        self._resume(min(self.waiting.keys() - self.stalled or self.waiting, default=None))

    def _lacks_threads(self, group):
        if not self.waiting:
            return False
        elsewhere = reduce(np.logical_or, self.waiting.values())
        return (self._by(group, self.active).any(1) & self._by(group, elsewhere).any(1)).any()

    def _stall(self):
        self._wait(self.place, self.active)
        self.stalled.add(self.place)
        if not (others := self.waiting.keys() - self.stalled):
            raise Fault("Deadlock: threads that must meet here wait at different instructions.")
        self._resume(min(others))

    def _wait(self, place, mask):
        if mask.any():
            self.waiting[place] = self.waiting.get(place, False) | mask

    def _resume(self, place):
        self.place = place
        if place is not None:
            mask = self.waiting.pop(place)
            self.active = None if mask.all() else mask
            self.stalled.discard(place)
