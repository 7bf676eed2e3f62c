"""The text of one kernel, parsed."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

JUMPS = ("bra", "bra.uni", "ret", "exit")


class Fault(Exception):
    """The kernel does what is wrong or undefined, or what the executor cannot judge."""


class Address(NamedTuple):
    base: str
    offset: int


@dataclass
class Instruction:
    text: str
    guard: str | None  # a predicate, with "!" in front if it is negated
    opcode: str
    operands: list  # each a name or a constant, a tuple of those, or an `Address`
    last_uses: list[str] = field(default_factory=list)  # registers that nothing reads afterwards

    @property
    def registers(self):
        return re.findall(r"%[\w.]+", self.text)


@dataclass
class Program:
    entry: str
    parameters: dict[str, int]  # the bytes of each, in order
    shared_symbols: list[str]  # the names of the dynamic shared memory
    threads: int | None  # in a block, if it demands a number
    register_bytes: dict[str, int] = field(default_factory=dict)
    predicates: set[str] = field(default_factory=set)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


def parse(text):
    text = re.sub(r"//.*", "", text)
    head = re.search(r"\.entry\s+(\w+)\s*\(([^)]*)\)([^{]*)\{", text)
    threads = re.search(r"\.reqntid\s+(\d+)", head[3])
    program = Program(
        entry=head[1],
        parameters={name: int(bits) // 8 for bits, name in re.findall(r"\.param\s+\.\w(\d+)[^,]*\s(\w+)", head[2])},
        shared_symbols=re.findall(r"\.extern\s+\.shared[^;]*\s(\w+)\[\]", text),
        threads=int(threads[1]) if threads else None,
    )
    for statement in text[head.end() :].split(";"):
        statement = " ".join(statement.split())
        while prefix := re.match(r"(?:[{}]|([$\w]+):(?!:)) ?", statement):  # scopes' braces, and labels
            if prefix[1] in program.labels:
                raise Fault(f"The label {prefix[1]} is in two scopes, which the executor cannot tell apart.")
            if prefix[1]:
                program.labels[prefix[1]] = len(program.instructions)
            statement = statement[prefix.end() :]
        if statement.startswith(".reg"):
            _declare(program, statement)
        elif statement and not statement.startswith(".pragma"):
            guard, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", statement).groups()
            program.instructions.append(Instruction(statement, guard, opcode, _operands(operands)))
    _mark_last_uses(program)
    return program


def _declare(program, statement):
    """`.reg .b32 %r<3>, x` declares %r0, %r1, %r2 and x."""
    kind, listed = re.fullmatch(r"\.reg ?\.(\w+) (.*)", statement).groups()
    names = []
    for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", listed):
        names += [f"{name}{number}" for number in range(int(count))] if count else [name]
    if kind == "pred":
        program.predicates.update(names)
    else:
        program.register_bytes |= dict.fromkeys(names, int(kind[1:]) // 8)


def _operands(text):
    operands = []
    for operand in re.findall(r"\{[^}]*\}|[^,]+", text.replace(" ", "")):
        if operand.startswith("["):
            base, _, offset = operand[1:-1].partition("+")
            operands.append(Address(base, int(offset or "0", 0)))
        elif operand.startswith("{") or "|" in operand:
            operands.append(tuple(re.split("[,|]", operand.strip("{}"))))
        else:
            operands.append(operand)
    return operands


def _mark_last_uses(program):
    """Most registers live for a few instructions of one basic block. Freeing those keeps the rest in the cache."""
    starts = set(program.labels.values())
    places, basic_block, basic_blocks = defaultdict(list), 0, []
    for index, instruction in enumerate(program.instructions):
        basic_block += index in starts
        basic_blocks.append(basic_block)
        basic_block += instruction.opcode in JUMPS
        for name in instruction.registers:
            places[name].append(index)
    for name, (first, *later) in places.items():
        instruction = program.instructions[first]
        target = instruction.operands[0] if instruction.operands else ()
        is_set = not instruction.guard and first not in later and not instruction.opcode.startswith("bar")
        is_set = is_set and (name == target or (type(target) is tuple and name in target))
        if is_set and later and basic_blocks[first] == basic_blocks[later[-1]]:
            program.instructions[later[-1]].last_uses.append(name)
