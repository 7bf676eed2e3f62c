"""The instructions that use memory."""

import numpy as np

from tests.support.ptx.lanes import DTYPES, SIZES
from tests.support.ptx.program import Fault
from tests.support.ptx.table import Step, form
from tests.support.ptx.warps import REDUCTIONS, from_lanes, lane_numbers

SPACE = r"\.(global|shared)(?:::cta)?"
CACHE_HINTS = r"(?:\.(?:nc|ca|cg|cs|wb|wt|L1::evict_\w+|L2::\d+B))*"
ORDERING = r"(?:\.(?:relaxed|acquire|release|acq_rel|cta|gpu|sys))*"
VECTOR = r"(?:\.v([248]))?"
ELEMENT = r"\.([bsu](?:8|16|32|64)|f32|f64)"


def _listed(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def _addresses(lanes, space, address):
    base = lanes.read(address.base, "s64" if space == "global" else "s32")
    return base.astype(np.int64, copy=False) + address.offset


def _load(lanes, space, addresses, kind, count):
    """`count` neighbouring values from each lane's address."""
    contents = lanes.memories[space].load(lanes, lanes.gather(addresses), count * SIZES[kind])
    values = [lanes.scatter(column) for column in contents.view(DTYPES[kind]).T]
    if addresses.shape[1] == 1 and (lanes.enabled is None or lanes.enabled.shape[1] == 1):
        return [value[:, :1] for value in values]  # what follows from them is then worked out once a block
    return values


def _store(lanes, space, addresses, values):
    contents = np.stack([lanes.gather(value) for value in values], 1).view(np.uint8)
    lanes.memories[space].store(lanes, lanes.gather(addresses), contents)


@form(rf"ld\.param(?:::entry)?{ELEMENT}")
def _load_parameter(kind):
    def run(lanes, target, address):
        if address.offset or address.base not in lanes.registers:
            raise Fault("It reads a parameter that the kernel is not given.")
        lanes.write(target, kind, lanes.read(address.base, kind))

    return Step(run)


@form(rf"ld{SPACE}{CACHE_HINTS}{VECTOR}{ELEMENT}")
def _load_vector(space, length, kind):
    count = int(length or 1)

    def run(lanes, targets, address):
        values = _load(lanes, space, _addresses(lanes, space, address), kind, count)
        for target, value in zip(_listed(targets), values, strict=True):
            lanes.write(target, kind, value)

    return Step(run, space=space, width=count * SIZES[kind])


@form(rf"st{SPACE}{CACHE_HINTS}{VECTOR}{ELEMENT}")
def _store_vector(space, length, kind):
    def run(lanes, address, sources):
        _store(lanes, space, _addresses(lanes, space, address), [lanes.read(x, kind) for x in _listed(sources)])

    return Step(run, space=space, width=int(length or 1) * SIZES[kind])


UPDATES = REDUCTIONS | {
    "exch": lambda _old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
UPDATE = rf"\.({'|'.join(UPDATES)})(?:\.noftz)?"


@form(rf"(atom|red){ORDERING}{SPACE}{ORDERING}{UPDATE}{VECTOR}\.([bsu](?:32|64)|f16|f32|f64)")
def _atomic(name, space, update, length, kind):
    """`red` is `atom` with no result. Each element of a vector is atomic on its own."""
    count = int(length or 1)

    def run(lanes, *operands):
        targets, address, *sources = operands if name == "atom" else (("_",) * count, *operands)
        addresses = lanes.gather(_addresses(lanes, space, address))
        if (addresses % (count * SIZES[kind])).any():
            raise Fault(f"Misaligned access of {count * SIZES[kind]} bytes.")
        for index, target in enumerate(_listed(targets)):
            values = [lanes.gather(lanes.read(_listed(source)[index], kind)) for source in sources]
            own = addresses + index * SIZES[kind]
            found = lanes.memories[space].update(lanes, own, DTYPES[kind], UPDATES[update], *values)
            lanes.write(target, kind, lanes.scatter(found))

    return Step(run, space=space, width=SIZES[kind])


def _fragment_addresses(lanes, address, matrix, transposed):
    """Where the two 16-bit elements are that each thread holds of an 8x8 matrix. Eight lanes each name one row."""
    lane, rows = lane_numbers(lanes), _addresses(lanes, "shared", address)
    for element in range(2):
        row, column = lane // 4, lane % 4 * 2 + element
        row, column = (column, row) if transposed else (row, column)
        start = from_lanes(rows, 8 * matrix + row)
        if (lanes.gather(start) % 16).any():
            raise Fault("Misaligned row of a matrix.")
        yield start + 2 * column


MATRICES = r"\.sync\.aligned(?:\.m8n8|\.x[124])+(\.trans)?(?:\.m8n8)?\.shared(?:::cta)?\.b16"


@form(f"ldmatrix{MATRICES}")
def _load_matrices(transposed):
    def run(lanes, targets, address):
        places = [list(_fragment_addresses(lanes, address, i, transposed)) for i in range(len(_listed(targets)))]
        for target, pair in zip(_listed(targets), places, strict=True):
            halves = [_load(lanes, "shared", addresses, "u16", 1)[0] for addresses in pair]
            lanes.write(target, "u16x2", np.stack(halves, -1))

    return Step(run, together="warp", space="shared", width=2)


@form(f"stmatrix{MATRICES}")
def _store_matrices(transposed):
    def run(lanes, address, sources):
        for matrix, source in enumerate(_listed(sources)):
            for element, addresses in enumerate(_fragment_addresses(lanes, address, matrix, transposed)):
                _store(lanes, "shared", addresses, [lanes.read(source, "u16x2")[..., element]])

    return Step(run, together="warp", space="shared", width=2)
