"""The PTX executor passes a sound kernel, and catches each fault that is planted in one."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.ptx import Fault, run_kernel

THREADS = 64
# Each thread starts with its number in %r0, its block's in %r1, and its own word's address in %rd0 (the input), %rd1
# (the output) and %r2 (shared memory). %rd2 is the output's start, and %p0 is true in the first warp.
FRAME = """
.extern .shared .align 16 .b8 scratch[];
.visible .entry sample(.param .u64 source, .param .u64 target)
.reqntid 64
{
    .reg .pred %p<3>; .reg .b32 %r<8>; .reg .b64 %rd<4>;
    mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x; setp.lt.u32 %p0, %r0, 32;
    mad.lo.s32 %r3, %r1, 64, %r0;
    ld.param.b64 %rd0, [source]; mad.wide.s32 %rd0, %r3, 4, %rd0;
    ld.param.b64 %rd2, [target]; mad.wide.s32 %rd1, %r3, 4, %rd2;
    mov.b32 %r2, scratch; mad.lo.s32 %r2, %r0, 4, %r2;
    BODY
    ret;
}
"""
FRAME_INSTRUCTIONS = 11
COPY = "ld.global.b32 %r3, [%rd0]; st.global.b32 [%rd1], %r3;"


def run(body, blocks=2, source=None, target=None):
    size = blocks * THREADS
    source = np.arange(size, dtype="i4") if source is None else source
    target = np.ma.masked_all(size, "i4") if target is None else target
    kernel = SimpleNamespace(text=FRAME.replace("BODY", body), threads=THREADS, shared_bytes=4 * THREADS)
    return target, run_kernel(kernel, (blocks, 1, 1), [source], [], [target])


def exchange(distance, barrier, space="shared"):
    """Each thread writes its number, and after `barrier` reads that of the thread at `number ^ distance`."""
    if space == "shared":
        own, other = "%r2", f"xor.b32 %r4, %r2, {4 * distance}; ld.shared.b32 %r3, [%r4];"
    else:
        own, other = "%rd1", f"xor.b64 %rd3, %rd1, {4 * distance}; ld.global.b32 %r3, [%rd3]; bar.sync 0;"
    return f"st.{space}.b32 [{own}], %r0; {barrier} {other} st.global.b32 [%rd1], %r3;"


def test_it_counts_each_warps_instructions_and_each_threads_bytes():
    target, counts = run("ld.global.b32 %r3, [%rd0]; @%p0 st.global.b32 [%rd1], %r3;", blocks=600)  # two batches
    stored = np.arange(600 * THREADS) % THREADS < 32
    assert target.mask.tolist() == (~stored).tolist()
    assert target.compressed().tolist() == np.flatnonzero(stored).tolist()
    assert counts.instructions == 600 * 2 * (FRAME_INSTRUCTIONS + 2)
    assert (counts.loaded_from, counts.stored_bytes) == ((600 * 64 * 4, 0), 600 * 32 * 4)


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize(("distance", "barrier"), [(0, ""), (1, "bar.warp.sync -1;"), (33, "bar.sync 0;")])
def test_threads_may_exchange_values_across_a_barrier_for_both(space, distance, barrier):
    target, _ = run(exchange(distance, barrier, space))
    assert target.tolist() == [thread ^ distance for thread in range(THREADS)] * 2


@pytest.mark.parametrize(("trips", "warp_trips"), [("%r1", 2 * (1 + 1 + 2)), ("%r0", 3 * (31 + 63))])
def test_blocks_and_threads_that_part_ways_meet_again(trips, warp_trips):
    loop = f"mov.b32 %r4, 0; AGAIN: add.s32 %r4, %r4, 1; setp.lt.s32 %p1, %r4, {trips}; @%p1 bra AGAIN;"
    target, counts = run(loop + exchange(63, "bar.sync 0;").replace("%r0", "%r4"), blocks=3)
    by_thread = [block if trips == "%r1" else 63 - thread for block in range(3) for thread in range(THREADS)]
    assert target.tolist() == [max(count, 1) for count in by_thread]
    assert counts.instructions == 3 * 2 * (FRAME_INSTRUCTIONS + 6) + 3 * warp_trips


def test_blocks_that_return_at_once_leave_the_others_their_registers():
    target, counts = run(f"setp.eq.s32 %p1, %r1, 1; @%p1 bra END; {COPY} END:", blocks=3)
    assert target.tolist() == [*range(64), *[None] * 64, *range(128, 192)]
    assert counts.instructions == 3 * 2 * (FRAME_INSTRUCTIONS + 2) + 2 * 2 * 2


def test_a_barrier_waits_for_threads_that_are_further_down_the_text():
    swap = "bar.sync 0; xor.b32 %r4, %r2, 128; ld.shared.b32 %r3, [%r4]; st.global.b32 [%rd1], %r3; ret;"
    target, _ = run(f"@%p0 bra ASIDE; st.shared.b32 [%r2], 7; BACK: {swap} ASIDE: st.shared.b32 [%r2], 9; bra BACK;")
    assert target.tolist() == ([7] * 32 + [9] * 32) * 2


def test_threads_may_store_the_same_value_and_may_share_an_atomic():
    assert run("st.global.b32 [%rd2], 5; st.global.b32 [%rd2], 5;")[0].compressed().tolist() == [5]
    body = "atom.global.gpu.relaxed.add.u32 %r3, [%rd2 + 512], 2; st.global.b32 [%rd1], %r3;"
    target, _ = run(body, target=np.zeros(129, "i4"))
    assert sorted(target) == list(range(0, 258, 2))


ZEROED = "st.shared.b32 [%r2], 0; bar.sync 0;"
FAULTS = {
    "no barrier": (exchange(33, ""), "Race with a write.*shared"),
    "no barrier within a warp": (exchange(1, ""), "Race with a write.*shared"),
    "a barrier for a warp only": (exchange(33, "bar.warp.sync -1;"), "Race with a write.*shared"),
    "no barrier before reuse": (exchange(33, "bar.sync 0;") + "st.shared.b32 [%r2], -1;", "Race with a read.*shared"),
    "reuse by the last of many readers": (
        ZEROED + "ld.shared.b32 %r3, [scratch]; setp.eq.s32 %p1, %r0, 63; @%p1 st.shared.b32 [scratch], 1;",
        "Race with a read.*thread 63",
    ),
    "two writes": ("st.shared.b32 [%r2], 1; xor.b32 %r4, %r2, 4; st.shared.b32 [%r4], 2;", "Race with a write"),
    "one write of many values": ("st.shared.b32 [scratch], %r0;", "Race.*in the same instruction"),
    "a byte of another's word": (
        "st.shared.b32 [%r2], 0; xor.b32 %r4, %r2, 7; ld.shared.u8 %r3, [%r4];",
        "Race with a write",
    ),
    "no barrier in global memory": (exchange(33, "", "global"), "Race with a write.*output 0"),
    "a read of another block's": (exchange(64, "bar.sync 0;", "global"), "Race with a write.*output 0"),
    "blocks that write one word": ("st.global.b32 [%rd2], %r1;", "Race.*output 0"),
    "a read beside an atomic": (
        ZEROED + "red.shared.add.u32 [scratch], 1; ld.shared.b32 %r3, [scratch];",
        "Race with an atomic",
    ),
    "a write beside an atomic": (
        ZEROED + "red.shared.add.u32 [scratch], 1; st.shared.b32 [%r2], 0;",
        "Race with an atomic",
    ),
    "an atomic beside a write": ("st.shared.b32 [%r2], 0; red.shared.add.u32 [scratch], 1;", "Race with a write"),
    "an atomic beside a read": (
        ZEROED + "ld.shared.b32 %r3, [%r2]; red.shared.add.u32 [scratch], 1;",
        "Race with a read",
    ),
    "past an input": ("ld.global.b32 %r3, [%rd0 + 4];", "Out-of-bounds.*byte 512 of 512 in input 0.*63 of block 1"),
    "before an output": ("st.global.b32 [%rd1 + -4], 0;", "Out-of-bounds.*byte -4 of 512 in output 0"),
    "a null pointer": ("mov.b64 %rd3, 0; ld.global.b32 %r3, [%rd3];", "Out-of-bounds.*address 0x0"),
    "past shared memory": ("st.shared.b32 [%r2 + 4], 0;", "Out-of-bounds.*byte 256 of 256 in shared"),
    "a write to an input": ("st.global.b32 [%rd0], 0;", "Write to an input"),
    "a misaligned vector": ("ld.global.v2.b32 {%r3, %r4}, [%rd0];", "Misaligned access of 8 bytes.*thread 1 "),
    "a misaligned word": ("st.shared.b32 [scratch + 2], 0;", "Misaligned access of 4 bytes"),
    "a misaligned matrix": (
        ZEROED + "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r3}, [%r2];",
        "Misaligned row",
    ),
    "an unwritten output": ("ld.global.b32 %r3, [%rd1];", "nothing wrote.*output 0"),
    "an atomic on an unwritten output": ("red.global.add.u32 [%rd1], 1;", "nothing wrote.*output 0"),
    "unwritten shared memory": (
        "@%p0 st.shared.b32 [%r2], 0; ld.shared.b32 %r3, [%r2];",
        "nothing wrote.*shared memory, by thread 32 ",
    ),
    "a barrier for some": ("@%p0 bar.sync 0;", "Only part of a block"),
    "two barriers": ("@%p0 bra OTHER; bar.sync 0; ret; OTHER: bar.sync 1;", "Deadlock"),
    "a shuffle for some": (
        "setp.eq.s32 %p1, %r0, 0; @%p1 shfl.sync.bfly.b32 %r3, %r0, 1, 31, -1;",
        "Only part of a warp",
    ),
    "an unknown instruction that no thread reaches": ("ret; sad.s32 %r3, %r0, %r1, 0;", "Unknown instruction sad.s32"),
    "an unknown modifier": ("add.sat.s32 %r3, %r0, %r1;", "Unknown instruction add.sat.s32"),
    "an unknown register": ("mov.u32 %r3, %smid;", "Unknown register %smid"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    body, message = FAULTS[fault]
    with pytest.raises(Fault, match=message):
        run(body)


def test_a_race_between_blocks_is_caught_when_they_run_in_different_batches():
    first_and_last = "rem.u32 %r3, %r1, 599; setp.eq.s32 %p1, %r3, 0; @%p1 st.global.b32 [%rd2], %r1;"
    with pytest.raises(Fault, match=r"Race with a write.*block 599"):
        run(first_and_last, blocks=600)


def test_what_one_kernel_leaves_unwritten_the_next_may_not_read():
    half, _ = run("@%p0 st.global.b32 [%rd1], %r0;")
    assert run(COPY.replace("ld.", "@%p0 ld.").replace("st.", "@%p0 st."), source=half)[0].tolist() == half.tolist()
    with pytest.raises(Fault, match="nothing wrote, at byte 128 of 512 in input 0"):
        run(COPY, source=half)


@pytest.mark.parametrize(
    ("threads", "grid", "scalars", "message"),
    [(64, (1, 1, 1), [3], "takes arguments"), (128, (1, 1, 1), [], "128 threads"), (64, (1, 65536, 1), [], "grid")],
)
def test_a_launch_that_does_not_fit_the_kernel_is_refused(threads, grid, scalars, message):
    kernel = SimpleNamespace(text=FRAME.replace("BODY", ""), threads=threads, shared_bytes=0)
    with pytest.raises(Fault, match=message):
        run_kernel(kernel, grid, [np.zeros(1)], scalars, [np.zeros(1)])
