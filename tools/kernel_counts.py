"""Count what the plugins cost R50-FPN in FP16 on photographs, by running their PTX on the tests' executor.

    python -m tools.kernel_counts model.safetensors PHOTOGRAPH...

These are counts, not times. `tools.op_inputs` makes a checkpoint to count with.
"""

import argparse
from collections import OrderedDict
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import numpy as np

from deploy_rcnn.model.checkpoint import load_checkpoint
from rcnn_plugins import nms, proposals, roi_align
from tests.support.ptx.plans import CountingRun
from tools.op_inputs import OpCall, op_calls

CAPABILITY = 90
CACHE_BYTES = 4 * 2**20  # the L2 of a T4 or an Orin


def missed_bytes(crops: OpCall, order: Iterable[int]) -> int:
    """What a least-recently-used cache misses, if each box in turn reads all the FP16 cells under it."""
    *features, (boxes,) = crops.inputs
    cell_bytes = 2 * features[0].shape[1]
    levels = np.searchsorted(crops.attributes["min_areas"], (boxes[:, 2:] - boxes[:, :2]).prod(1), "right") - 1
    corners = (boxes / np.take(crops.attributes["strides"], levels)[:, None]).astype(int)
    cached: OrderedDict[tuple, None] = OrderedDict()
    misses = 0
    for row in order:
        x1, y1, x2, y2 = corners[row]
        for cell in product([levels[row]], range(y1, y2 + 2), range(x1, x2 + 2)):
            misses += cell not in cached
            cached[cell] = None
            cached.move_to_end(cell)
            if len(cached) * cell_bytes > CACHE_BYTES:
                cached.popitem(last=False)
    return misses * cell_bytes


def count(calls: list[OpCall]) -> dict[str, float]:
    """In millions."""
    selection, first_nms, crops, last_nms, *_ = calls
    runs = {name: CountingRun(CAPABILITY) for name in ("proposals", "NMS", "ROIAlign")}
    proposals.select_proposals(runs["proposals"], *selection.inputs, **selection.attributes)
    for call in (first_nms, last_nms):
        nms.batched_nms(runs["NMS"], *call.inputs, **call.attributes)
    *features, boxes = crops.inputs
    roi_align.roi_align(runs["ROIAlign"], *(level.astype("f2") for level in features), boxes, **crops.attributes)
    pyramid = {name: crops.attributes[name] for name in ("strides", "min_areas")}
    ((order,),) = CountingRun(CAPABILITY)(roi_align.ORDER_BOXES, boxes, **pyramid)
    counts = {f"{name}: instructions": sum(x.instructions for _, x in run.launches) for name, run in runs.items()}
    counts |= {f"{name}: bytes loaded": x.loaded_bytes for name, x in runs["ROIAlign"].launches}
    counts["bytes missed, by score"] = missed_bytes(crops, range(len(order)))
    counts["bytes missed, by place"] = missed_bytes(crops, order)
    return {name: value / 1e6 for name, value in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("photographs", type=Path, nargs="+")
    arguments = parser.parse_args()
    model = load_checkpoint(arguments.checkpoint)
    rows = [count(op_calls(model, photograph)) for photograph in arguments.photographs]
    print("| millions, an image | mean | least | most |\n| --- | --- | --- | --- |")
    for name in rows[0]:
        values = [row[name] for row in rows]
        print(f"| {name} | {np.mean(values):.1f} | {min(values):.1f} | {max(values):.1f} |")


if __name__ == "__main__":
    main()
