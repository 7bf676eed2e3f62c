"""The instructions that stay within a thread, as NVIDIA's PTX ISA defines them."""

import operator

import numpy as np

from tests.support.ptx.lanes import DTYPES, SIZES
from tests.support.ptx.table import Operation, Step, form

INTEGER = r"([su](?:16|32|64)|[su]16x2)"
FLOAT = r"(f32|f64|b?f16(?:x2)?)"
LOGICAL = r"(pred|b16|b32|b64)"
WORD = r"([bsu](?:16|32|64))"
SCALAR = r"([bsu](?:8|16|32|64)|f32|f64|b?f16)"
NEAREST = r"(?:\.rn)?"


def _quotient(a, b):
    """Rounded toward zero."""
    return (a - np.fmod(a, b)) // b


def _high_half(a, b):
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}8"
        return a.astype(wide) * b.astype(wide) >> 8 * a.itemsize
    return (a.astype(object) * b.astype(object) >> 64).astype(a.dtype)


def _fused(a, b, c):
    """Below FP64, the product is exact in FP64."""
    return (a.astype("f8") * b.astype("f8") + c.astype("f8")).astype(a.dtype)


def _permute_bytes(a, b, selectors):
    pool = a.astype("u8") | b.astype("u8") << 32
    result = 0
    for place in range(4):
        selector = selectors >> 4 * place & 15
        byte = (pool >> 8 * (selector & 7)).astype("u4") & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _logic_table(a, b, c, table):
    result = np.zeros((1, 1), "u4")
    for row in range(8):
        if table.item() >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _bits_of(x):
    """On a new last axis, from the lowest."""
    return np.unpackbits(np.ascontiguousarray(x)[..., None].view("u1"), axis=-1, bitorder="little")


def _bit_length(x):
    return (_bits_of(x) * np.arange(1, 8 * x.itemsize + 1, dtype="u1")).max(-1).astype("u4")


def _reversed_bits(x):
    return np.packbits(_bits_of(x)[..., ::-1], axis=-1, bitorder="little").view(x.dtype)[..., 0]


def _places(count, x):
    """A shift count of x's type. NumPy, like PTX, shifts every bit out for a count beyond the width."""
    return np.minimum(count, 64).astype(x.dtype)


def _extract_field(x, start, length):
    length = length & 255
    spare = _places(8 * x.itemsize - np.minimum(length, 8 * x.itemsize), x)
    return np.where(length == 0, 0, x >> _places(start & 255, x) << spare >> spare)


def _insert_field(field, x, start, length):
    start = _places(start & 255, x)
    mask = ~(~np.zeros_like(x) << _places(length & 255, x)) << start
    return x & ~mask | field << start & mask


# Each has one group, for its type T. Then come its function, its result's type, and its sources' types.
OPERATIONS = {
    rf"add\.{INTEGER}": (operator.add, "T T T"),
    rf"sub\.{INTEGER}": (operator.sub, "T T T"),
    rf"mul\.lo\.{INTEGER}": (operator.mul, "T T T"),
    rf"mul\.hi\.{INTEGER}": (_high_half, "T T T"),
    rf"mad\.lo\.{INTEGER}": (lambda a, b, c: a * b + c, "T T T T"),
    rf"div\.{INTEGER}": (_quotient, "T T T"),
    rf"rem\.{INTEGER}": (np.fmod, "T T T"),
    rf"min\.{INTEGER}": (np.minimum, "T T T"),
    rf"max\.{INTEGER}": (np.maximum, "T T T"),
    rf"neg\.{INTEGER}": (operator.neg, "T T"),
    rf"abs\.{INTEGER}": (np.abs, "T T"),
    rf"and\.{LOGICAL}": (operator.and_, "T T T"),
    rf"or\.{LOGICAL}": (operator.or_, "T T T"),
    rf"xor\.{LOGICAL}": (operator.xor, "T T T"),
    rf"not\.{LOGICAL}": (operator.invert, "T T"),
    rf"shl\.{WORD}": (lambda x, count: x << _places(count, x), "T T u32"),
    rf"shr\.{WORD}": (lambda x, count: x >> _places(count, x), "T T u32"),
    rf"bfe\.{WORD}": (_extract_field, "T T u32 u32"),
    rf"bfi\.{WORD}": (_insert_field, "T T T u32 u32"),
    rf"popc\.{WORD}": (lambda x: _bits_of(x).sum(-1), "u32 T"),
    rf"clz\.{WORD}": (lambda x: 8 * x.itemsize - _bit_length(x), "u32 T"),
    r"bfind\.(u32|u64)": (lambda x: _bit_length(x) - 1, "u32 T"),
    rf"brev\.{WORD}": (_reversed_bits, "T T"),
    r"prmt\.(b32)": (_permute_bytes, "T T T T"),
    r"lop3\.(b32)": (_logic_table, "T T T T T"),
    rf"add{NEAREST}\.{FLOAT}": (operator.add, "T T T"),
    rf"sub{NEAREST}\.{FLOAT}": (operator.sub, "T T T"),
    rf"mul{NEAREST}\.{FLOAT}": (operator.mul, "T T T"),
    r"fma\.rn\.(f32|b?f16(?:x2)?)": (_fused, "T T T T"),
    rf"div\.(?:rn|full|approx)\.{FLOAT}": (operator.truediv, "T T T"),
    rf"min\.{FLOAT}": (np.fmin, "T T T"),
    rf"max\.{FLOAT}": (np.fmax, "T T T"),
    rf"min\.NaN\.{FLOAT}": (np.minimum, "T T T"),
    rf"max\.NaN\.{FLOAT}": (np.maximum, "T T T"),
    rf"neg\.{FLOAT}": (operator.neg, "T T"),
    rf"abs\.{FLOAT}": (np.abs, "T T"),
    rf"copysign\.{FLOAT}": (lambda sign, x: np.copysign(x, sign), "T T T"),
    rf"rcp\.(?:rn|approx)\.{FLOAT}": (np.reciprocal, "T T"),
    rf"sqrt\.(?:rn|approx)\.{FLOAT}": (np.sqrt, "T T"),
    rf"rsqrt\.approx\.{FLOAT}": (lambda x: 1 / np.sqrt(x), "T T"),
    rf"ex2\.approx\.{FLOAT}": (np.exp2, "T T"),
    rf"lg2\.approx\.{FLOAT}": (np.log2, "T T"),
    rf"selp\.{SCALAR}": (lambda a, b, condition: np.where(condition, a, b), "T T T pred"),
    r"mov\.(pred|[su](?:16|32|64)|f32|f64)": (lambda x: x, "T T"),
    r"cvta(?:\.to)?\.global\.(u64)": (lambda x: x, "T T"),
}


def _register(pattern, function, types):
    @form(pattern)
    def build(kind):
        result, *sources = types.replace("T", kind).split()
        return Operation(function, result, tuple(sources))


for _pattern, _entry in OPERATIONS.items():
    _register(_pattern, *_entry)


@form(r"(mul|mad)\.wide\.([su])(16|32)")
def _widening_product(name, sign, bits):
    narrow, wide = sign + bits, f"{sign}{2 * int(bits)}"
    if name == "mul":
        return Operation(lambda a, b: a.astype(DTYPES[wide]) * b, wide, (narrow, narrow))
    return Operation(lambda a, b, c: a.astype(DTYPES[wide]) * b + c, wide, (narrow, narrow, wide))


@form(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(direction, mode):
    def shift(low, high, count):
        both, count = low.astype("u8") | high.astype("u8") << 32, count & 31 if mode == "wrap" else count.clip(max=32)
        return both << count >> 32 if direction == "l" else both >> count

    return Operation(shift, "b32", ("b32",) * 3)


@form(r"mov\.(b16|b32|b64)")
def _move(kind):
    """Either side may be a list of parts, from the lowest."""

    def run(lanes, target, source):
        if isinstance(source, tuple):
            bits = 8 * SIZES[kind] // len(source)
            value = sum(lanes.read(x, f"b{bits}").astype(DTYPES[kind]) << bits * i for i, x in enumerate(source))
        else:
            value = lanes.read(source, kind)
        if isinstance(target, tuple):
            bits = 8 * SIZES[kind] // len(target)
            for index, part in enumerate(target):
                lanes.write(part, f"b{bits}", value >> bits * index)
        else:
            lanes.write(target, kind, value)

    return Step(run)


COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: a != b if a.dtype.kind in "iu" else (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
    **dict(zip(("lo", "ls", "hi", "hs"), (operator.lt, operator.le, operator.gt, operator.ge), strict=True)),
}
# These are also true of a NaN.
OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
COMPARISON = f"({'|'.join(COMPARISONS | OPPOSITES)})"


def _comparison(name):
    return COMPARISONS.get(name) or (lambda a, b: ~COMPARISONS[OPPOSITES[name]](a, b))


@form(rf"setp\.{COMPARISON}\.{SCALAR}")
def _compare(name, kind):
    return Operation(_comparison(name), "pred", (kind, kind))


@form(rf"setp\.{COMPARISON}\.(b?f16x2)")
def _compare_pairs(name, kind):
    def run(lanes, targets, a, b):
        results = _comparison(name)(lanes.read(a, kind), lanes.read(b, kind))
        for index, target in enumerate(targets):
            lanes.write(target, "pred", results[..., index])

    return Step(run)


TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@form(rf"cvt{NEAREST}\.{SCALAR}\.{SCALAR}")
def _convert(result, source):
    return Operation(lambda x: x.astype(DTYPES[result]), result, (source,))


@form(rf"cvt\.({'|'.join(TO_WHOLE)})\.{SCALAR}\.{SCALAR}")
def _round(mode, result, source):
    def saturated(x):
        limits, whole = np.iinfo(DTYPES[result]), np.nan_to_num(TO_WHOLE[mode](x).astype("f8"))
        return np.where(whole >= limits.max, limits.max, whole.clip(limits.min).astype(limits.dtype))

    return Operation(TO_WHOLE[mode] if "f" in result else saturated, result, (source,))


@form(r"cvt\.sat\.f32\.f32")
def _clamp_to_unit():
    return Operation(lambda x: np.fmin(np.fmax(x, 0), 1), "f32", ("f32",))


@form(r"cvt\.rn\.(b?f16x2)\.f32")
def _convert_pair(result):
    return Operation(lambda high, low: np.stack(np.broadcast_arrays(low, high), -1), result, ("f32", "f32"))
