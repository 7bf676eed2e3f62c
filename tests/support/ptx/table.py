"""What each opcode does. An opcode must match a form whole, so a modifier that nobody thought of is refused too."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.support.ptx.program import Fault

_FORMS = []


class Step(NamedTuple):
    run: Callable  # takes the lanes, and then the operands
    together: str | None = None  # "warp" or "block", if those threads wait for each other here
    space: str | None = None  # the memory that it uses
    width: int = 0  # the bytes of each access


class Operation(NamedTuple):
    """An instruction that works out one value in each lane, from values in that lane."""

    function: Callable
    result: str
    sources: tuple[str, ...]

    def run(self, lanes, target, *operands):
        values = [lanes.read(operand, kind) for operand, kind in zip(operands, self.sources, strict=True)]
        lanes.write(target, self.result, self.function(*values))

    def flushing_subnormals(self):
        return self._replace(function=lambda *values: _flushed(self.function(*map(_flushed, values))))


def _flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x) if x.dtype.kind == "f" else x


def form(pattern):
    """Registers a function from the pattern's groups to a `Step` or an `Operation`. `.ftz` needs no place in it."""

    def register(build):
        _FORMS.append((re.compile(pattern), build))
        return build

    return register


@cache
def step_for(opcode):
    for pattern, build in _FORMS:
        if match := pattern.fullmatch(opcode.replace(".ftz", "")):
            built = build(*match.groups())
            if isinstance(built, Operation):
                return Step((built.flushing_subnormals() if ".ftz" in opcode else built).run)
            if ".ftz" not in opcode:
                return built
    raise Fault(f"Unknown instruction {opcode}. Add its form to tests/support/ptx.")
