"""The plugins of batched NMS."""

from collections.abc import Sequence
from typing import Any

from rcnn_plugins import nms_kernels as kernels
from rcnn_plugins.plugin import Launch, Plugin, Run, Spec, ceil_div, power_of_two
from rcnn_plugins.tuning import SETTINGS

MERGE_GROUPS = 32


def _plan_sort(boxes: Spec, scores: Spec, *, size: int, score_threshold: float) -> Launch:
    batch, groups, _ = scores.shape
    return Launch(
        outputs=[Spec(boxes.shape, "fp32"), Spec(scores.shape, "fp32"), Spec((batch, groups), "i32")],
        grid=(ceil_div(size, SETTINGS["sort_rows"]), groups, batch),
        constants={
            "N": size,
            "SCORE_THRESHOLD": score_threshold,
            "PADDED_N": power_of_two(size),
            "ROWS": SETTINGS["sort_rows"],
            "COLUMNS": SETTINGS["sort_columns"],
        },
    )


def _plan_overlaps(_boxes: Spec, counts: Spec, *, size: int, iou_threshold: float) -> Launch:
    batch, groups = counts.shape
    words = ceil_div(size, 32)
    lanes = min(SETTINGS["overlap_lanes"], words)
    return Launch(
        outputs=[Spec((batch, groups, words, size), "i32")],
        grid=(ceil_div(size, SETTINGS["overlap_rows"]) * lanes, groups, batch),
        constants={
            "N": size,
            "WORDS": words,
            "IOU_THRESHOLD": iou_threshold,
            "ROWS": SETTINGS["overlap_rows"],
            "LANES": lanes,
        },
    )


def _plan_resolve(_overlaps: Spec, _scores: Spec, counts: Spec, *, size: int, max_output: int) -> Launch:
    batch, groups = counts.shape
    words = ceil_div(size, 32)
    kept = min(size, max_output)
    return Launch(
        outputs=[Spec((batch, groups, kept), "i32"), Spec((batch, groups, kept), "fp32"), counts],
        grid=(1, groups, batch),
        constants={
            "N": size,
            "WORDS": words,
            "KEPT": kept,
            "PADDED_WORDS": power_of_two(words),
            "ROWS": min(SETTINGS["resolve_tile"] // power_of_two(words), power_of_two(size)),
        },
        warps=SETTINGS["resolve_warps"],
    )


def _plan_merge(*inputs: Spec, groups: int, size: int, max_output: int) -> Launch:
    batch = inputs[0].shape[0]
    kept = min(size, max_output)
    return Launch(
        outputs=[
            Spec((batch, 1), "i32"),
            Spec((batch, max_output, 4), "fp32"),
            Spec((batch, max_output), "fp32"),
            Spec((batch, max_output), "i32"),
        ],
        grid=(ceil_div(kept, SETTINGS["merge_rows"]), groups, batch),
        constants={
            "N": size,
            "KEPT": kept,
            "K": max_output,
            "PADDED_G": power_of_two(groups),
            "SEARCH_STEPS": kept.bit_length(),
            "ROWS": SETTINGS["merge_rows"],
            "GROUPS": min(MERGE_GROUPS, power_of_two(groups)),
        },
    )


SORT = Plugin("RcnnSortCandidates", kernels.sort_candidates, _plan_sort, inputs=2, outputs=3)
OVERLAPS = Plugin("RcnnOverlapBits", kernels.overlap_bits, _plan_overlaps, inputs=2, outputs=1)
RESOLVE = Plugin("RcnnResolveOverlaps", kernels.resolve_overlaps, _plan_resolve, inputs=3, outputs=3)
MERGE = Plugin("RcnnMergeGroups", kernels.merge_groups, _plan_merge, inputs=4, outputs=4)
PLUGINS = (SORT, OVERLAPS, RESOLVE, MERGE)


def batched_nms(
    run: Run, boxes: Any, scores: Any, *, iou_threshold: float, score_threshold: float, max_output: int
) -> Sequence[Any]:
    """Count, boxes, scores and groups, from boxes [B, G, N, 4] and scores [B, G, N] of any float type."""
    _, groups, size = scores.shape
    boxes, scores, counts = run(SORT, boxes, scores, size=size, score_threshold=score_threshold)
    (overlaps,) = run(OVERLAPS, boxes, counts, size=size, iou_threshold=iou_threshold)
    survivors = run(RESOLVE, overlaps, scores, counts, size=size, max_output=max_output)
    return run(MERGE, boxes, *survivors, groups=groups, size=size, max_output=max_output)
