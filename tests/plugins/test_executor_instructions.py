"""The PTX executor's results: for single instructions by the ISA's definitions, and for Triton's kernels by NumPy."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.ptx import Fault, run_kernel

# It stores each lane's %r0. %r1 is the lane's number, and %p0 is true in the odd ones.
FRAME = """
.extern .shared .align 16 .b8 scratch[];
.entry sample(.param .u64 target) {
    .reg .pred %p<3>; .reg .b16 %h<2>; .reg .b32 %r<4>; .reg .b64 %rd<2>;
    mov.u32 %r1, %laneid; and.b32 %r2, %r1, 1; setp.ne.b32 %p0, %r2, 0;
    BODY;
    ld.param.b64 %rd0, [target]; mad.wide.u32 %rd0, %r1, 4, %rd0; st.global.b32 [%rd0], %r0; ret;
}
"""
LANES = np.arange(32)
NAN, TRUTH = "0f7FC00000", "selp.b32 %r0, 1, 0, %p1"
# Each lane's word of a matrix holds the numbers of its two elements. The rows' addresses are given in reverse.
MATRIX = "mad.lo.s32 %r0, %r1, 0x20002, 0x10000; mad.lo.s32 %r2, %r1, 4, scratch; mad.lo.s32 %r3, %r1, -16, scratch"
STORED = f"{MATRIX}; st.shared.b32 [%r2], %r0; bar.sync 0"
RELOADED = "bar.sync 0; ld.shared.b32 %r0, [%r2]"
ROW, COLUMN = LANES // 4, LANES % 4 * 2

INSTRUCTIONS = {
    "div.s32 %r0, -7, 2": -3,
    "rem.s32 %r0, -7, 2": -1,
    "mul.hi.s32 %r0, -2, 0x40000000": -1,
    "mul.hi.u64 %rd1, -1, 6; cvt.u32.u64 %r0, %rd1": 5,
    "mul.wide.s32 %rd1, -1, 5; mov.b64 {_, %r0}, %rd1": -1,
    "shl.b32 %r0, 1, 32": 0,
    "shr.s32 %r0, -8, 200": -1,
    "shr.u32 %r0, -8, 28": 15,
    "shf.l.wrap.b32 %r0, 0xAB000000, 0xCD, 40": 0xCDAB,
    "shf.r.clamp.b32 %r0, 1, 2, 40": 2,
    "bfe.u32 %r0, 0xABCD, 4, 8": 0xBC,
    "bfe.s32 %r0, 0xABCD, 4, 8": 0xBC - 256,
    "bfi.b32 %r0, 0x12, 0xABCD, 4, 4": 0xAB2D,
    "popc.b64 %r0, -2": 63,
    "clz.b32 %r0, 0x100": 23,
    "bfind.u32 %r0, 0": -1,
    "brev.b32 %r0, 6": 0x60000000,
    "prmt.b32 %r0, 0x33221180, 0x77665544, 0x7810": 0x77FF1180,
    "lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x1E": 0x1E,
    "add.s16x2 %r0, 0x0001FFFF, 0x00010001": 0x00020000,
    "cvt.s32.s8 %r0, 0x1FE": -2,
    "cvt.rzi.s32.f32 %r0, 0f7F800000": 2**31 - 1,
    "cvt.rzi.u32.f32 %r0, 0fC0200000": 0,
    f"cvt.rzi.s32.f32 %r0, {NAN}": 0,
    "cvt.rni.s32.f32 %r0, 0f40200000": 2,  # 2.5
    "cvt.rn.f16x2.f32 %r0, 0f3F800000, 0f40000000": 0x3C004000,
    "cvt.rn.bf16.f32 %h0, 0f3F818000; mov.b32 %r0, {%h0, %h0}": 0x3F823F82,
    "fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002": 0x28800000,  # 2**-46, which a rounded product loses
    "add.ftz.f32 %r0, 0f00000001, 0f00000001": 0,
    f"max.f32 %r0, {NAN}, 0f3F800000": 0x3F800000,
    f"setp.ne.f32 %p1, {NAN}, 0f00000000; {TRUTH}": 0,
    f"setp.ltu.f32 %p1, {NAN}, 0f00000000; {TRUTH}": 1,
    f"setp.lt.u32 %p1, -1, 0; {TRUTH}": 0,
    f"setp.lt.f16x2 %p2|%p1, 0x00003C00, 0x3C000000; {TRUTH}": 1,
    "vote.sync.ballot.b32 %r0, !%p0, -1": 0x55555555,
    f"vote.sync.any.pred %p1, %p0, -1; {TRUTH}": 1,
    f"vote.sync.all.pred %p1, %p0, -1; {TRUTH}": 0,
    "redux.sync.add.s32 %r0, %r1, -1": 496,
    "neg.s32 %r2, %r1; redux.sync.max.u32 %r0, %r2, -1": -1,
    "shfl.sync.up.b32 %r0, %r1, 2, 0, -1": np.where(LANES < 2, LANES, LANES - 2),
    "shfl.sync.down.b32 %r0, %r1, 1, 0x181F, -1": np.where(LANES % 8 == 7, LANES, LANES + 1),
    f"shfl.sync.down.b32 %r2|%p1, %r1, 4, 31, -1; {TRUTH}": LANES < 28,
    "shfl.sync.idx.b32 %r0, %r1, 3, 0x101F, -1": LANES // 16 * 16 + 3,
    f"{STORED}; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r0}}, [%r3+112]": (
        (8 * (7 - ROW) + COLUMN) * 0x10001 + 0x10000
    ),
    f"{STORED}; ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {{%r0}}, [%r3+112]": (
        (8 * (7 - COLUMN) + ROW) * 0x10001 - 0x80000
    ),
    f"{MATRIX}; stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r3+112], {{%r0}}; {RELOADED}": (
        (8 * COLUMN + 7 - ROW) * 0x10001 + 0x80000
    ),
}


@pytest.mark.parametrize("body", INSTRUCTIONS, ids=lambda body: body.removeprefix(MATRIX)[:60])
def test_an_instruction_does_what_the_isa_says(body):
    target = np.ma.masked_all(32, "i4")
    run_kernel(
        SimpleNamespace(text=FRAME.replace("BODY", body), threads=32, shared_bytes=128), (1, 1, 1), [], [], [target]
    )
    assert target.tolist() == np.broadcast_to(INSTRUCTIONS[body], 32).tolist()


def integers(a, b):
    def divided(x, y):
        return np.sign(x) * np.sign(y) * (abs(x) // abs(y))

    shifts = a >> (b & 7), a << 9 | a >> 20 & 63
    return a * b, divided(a, b), a - divided(a, b) * b, divided(a, 49), *shifts, abs(a), np.minimum(a, b)


def floats(a, b):
    wide = a.astype("f4")
    exact = a * b + a, np.maximum(a, b), np.where(a < b, -a, abs(b)), np.floor(a), np.trunc(a)
    return *exact, np.sqrt(abs(wide)), np.exp(wide), wide / b


def collectives(a, b):
    reductions = a.sum(0), a.max(1)[:, None], a.argmin(1)[:, None], b.min()
    return *reductions, a.cumsum(0), b[:, ::-1].cumsum(1)[:, ::-1], a.T, np.sort(b, 1)


def atomics(a, b):
    rows = np.zeros((3, a.size), a.dtype)
    rows[0, :128] = a.reshape(-1, 128).sum(0)
    rows[1, :3] = [b.ravel()[start::3].max() for start in range(3)]
    rows[2, :32] = np.bincount(a.ravel().astype(int) & 31, minlength=32)
    return rows.reshape(3, *a.shape)


def sample(worker, oracle, dtype, architecture):
    from tests.support import sample_kernels

    ptx = worker.submit(sample_kernels.compiled, oracle.__name__, dtype, architecture).result()
    rng, shape, kind = np.random.default_rng(0), (2, sample_kernels.SIDE, sample_kernels.SIDE), np.dtype(TYPES[dtype])
    if oracle is integers:
        limits = np.iinfo(kind)
        inputs = rng.integers(limits.min, limits.max, shape, kind) >> rng.integers(0, limits.bits - 8, shape, kind) | 1
    else:  # sums of small whole numbers are exact in any order
        inputs = rng.normal(0, 2, shape) if oracle is floats else rng.integers(-40, 40, shape)
    return ptx, list(inputs.astype(kind))


TYPES = {"i32": "i4", "i64": "i8", "fp16": "f2", "fp32": "f4"}
SAMPLES = [
    (integers, "i32"),
    (integers, "i64"),
    (floats, "fp16"),
    (floats, "fp32"),
    (collectives, "i32"),
    (collectives, "i64"),
    (collectives, "fp16"),
    (atomics, "i32"),
    (atomics, "fp32"),
]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize(("oracle", "dtype"), SAMPLES)
def test_what_triton_compiles_gives_numpys_results(compiling_tensorrt, oracle, dtype, architecture):
    ptx, inputs = sample(compiling_tensorrt, oracle, dtype, architecture)
    expected = np.stack(np.broadcast_arrays(*oracle(*inputs))).astype(inputs[0].dtype)
    results = np.zeros_like(expected)
    run_kernel(ptx, (1, 1, 1), inputs, [], [results])
    exact = 5 if oracle is floats else len(results)  # the rest come from several roundings
    np.testing.assert_array_equal(results[:exact], expected[:exact])
    np.testing.assert_allclose(results[exact:], expected[exact:], rtol=1e-3 if dtype == "fp16" else 1e-6)


def test_a_compiled_kernel_races_once_its_barriers_are_taken_out(compiling_tensorrt):
    ptx, inputs = sample(compiling_tensorrt, collectives, "i32", 75)
    results = np.zeros((8, *inputs[0].shape), "i4")
    run_kernel(ptx, (1, 1, 1), inputs, [], [results])
    with pytest.raises(Fault, match=r"Race.*shared memory"):
        run_kernel(ptx._replace(text=re.sub(r"bar\.sync\s+0;", "", ptx.text)), (1, 1, 1), inputs, [], [results])


def counted_crop():
    from rcnn_plugins.roi_align import roi_align
    from tests.support.ptx.plans import CountingRun

    run = CountingRun(75)
    features = np.broadcast_to(np.arange(8, dtype="f4")[:, None, None], (1, 8, 6, 6))
    pooling = {"strides": [1], "min_areas": [0.0], "crop_size": 2, "sampling_ratio": 1, "aligned": True}
    (crops,) = roi_align(run, features, np.array([[[1, 1, 5, 5]]], "f4"), **pooling)
    return crops, run.launches


def test_a_plan_runs_on_numpy_arrays_and_is_counted(compiling_tensorrt):
    crops, launches = compiling_tensorrt.submit(counted_crop).result()
    assert crops.tolist() == np.broadcast_to(np.arange(8), (1, 1, 2, 2, 8)).tolist()
    name, counts = launches[-1]
    assert (name, counts.stored_bytes) == ("RcnnRoiAlign", crops.nbytes)
    assert counts.loaded_from[0] >= crops.nbytes
