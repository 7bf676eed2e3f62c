"""The instructions by which threads wait for each other, and those by which a warp's threads exchange registers."""

import numpy as np

from tests.support.ptx.lanes import WARP
from tests.support.ptx.program import Fault
from tests.support.ptx.table import Step, form


def from_lanes(value, sources):
    """Each thread's value from the lane `sources` of its own warp. `sources` has a column for each thread."""
    threads = sources.shape[1]
    sources = np.arange(threads) // WARP * WARP + sources
    value = np.broadcast_to(value, (len(value), threads))
    return value[:, sources[0]] if len(sources) == 1 else np.take_along_axis(value, sources, 1)


def lane_numbers(lanes):
    return np.arange(lanes.threads)[None] % WARP


def _require_whole_warps(lanes, members):
    if (lanes.read(members, "s32") != -1).any():
        raise Fault("The member mask names part of a warp, which the executor cannot run.")


def _over_warps(lanes, value, reduce):
    by_warp = np.broadcast_to(value, (len(value), lanes.threads)).reshape(len(value), -1, WARP)
    return np.repeat(reduce(by_warp, axis=2), WARP, axis=1)


@form(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def _shuffle(mode):
    def run(lanes, target, value, distance, limits, members):
        _require_whole_warps(lanes, members)
        lane, distance, limits = lane_numbers(lanes), lanes.read(distance, "s32") & 31, lanes.read(limits, "s32")
        segment = limits >> 8 & 31  # the bits of a lane's number that stay as they are
        bound = lane & segment | limits & 31 & ~segment
        source = {
            "up": lane - distance,
            "down": lane + distance,
            "bfly": lane ^ distance,
            "idx": lane & segment | distance & ~segment,
        }[mode]
        inside = source >= bound if mode == "up" else source <= bound
        target, flag = target if isinstance(target, tuple) else (target, "_")
        lanes.write(target, "b32", from_lanes(lanes.read(value, "b32"), np.where(inside, source, lane)))
        lanes.write(flag, "pred", inside)

    return Step(run, together="warp")


def _reduction(reduce, result, source):
    def run(lanes, target, value, members):
        _require_whole_warps(lanes, members)
        lanes.write(target, result, _over_warps(lanes, lanes.read(value, source), reduce))

    return Step(run, together="warp")


REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
VOTES = {"all": np.all, "any": np.any, "uni": lambda votes, axis: votes.all(axis) | ~votes.any(axis)}


@form(rf"redux\.sync\.({'|'.join(REDUCTIONS)})\.([bsu]32)")
def _reduce(name, kind):
    return _reduction(REDUCTIONS[name].reduce, kind, kind)


@form(rf"vote\.sync\.({'|'.join(VOTES)})\.pred")
def _vote(name):
    return _reduction(VOTES[name], "pred", "pred")


@form(r"vote\.sync\.ballot\.b32")
def _ballot():
    return _reduction(lambda votes, axis: (votes << np.arange(WARP)).sum(axis), "b32", "pred")


@form(r"(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)?")
def _block_barrier():
    def run(lanes, _number, *thread_count):
        if thread_count:
            raise Fault("The barrier is for part of a block, which the executor cannot run.")
        lanes.clock.synchronize_blocks(lanes.gather(lanes.blocks[:, None])[:: lanes.threads])

    return Step(run, together="block")


@form(r"bar\.warp\.sync")
def _warp_barrier():
    def run(lanes, members):
        _require_whole_warps(lanes, members)
        lanes.clock.synchronize_warps(lanes.thread_numbers()[::WARP] // WARP)

    return Step(run, together="warp")
