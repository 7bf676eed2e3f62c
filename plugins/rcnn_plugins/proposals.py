"""The plugins of proposal selection."""

from collections.abc import Sequence
from typing import Any

from rcnn_plugins import EMPTY
from rcnn_plugins import proposals_kernels as kernels
from rcnn_plugins.plugin import Dim, Launch, Plugin, Run, Spec, ceil_div, power_of_two
from rcnn_plugins.tuning import SETTINGS


def _chunk(top_k: int) -> int:
    """Any chunk that holds `top_k` is exact. A larger one narrows more in a pass, while it fits in registers."""
    return SETTINGS["narrow_chunk"] if top_k <= 2048 else max(16384, power_of_two(top_k))


def _most_survivors(anchors: Dim, top_k: int, passes: int) -> Dim:
    for _ in range(passes):
        anchors = ceil_div(anchors, _chunk(top_k)) * top_k
    return anchors


def _plan_narrow(*inputs: Spec, top_k: int, passes: int = 0) -> Launch:
    """`passes` have come before this one."""
    batch, anchors = inputs[0].shape
    levels = inputs[-1].shape[0] - 1
    return Launch(
        outputs=[Spec((batch, anchors), "i32")] * 2,
        grid=(ceil_div(_most_survivors(anchors, top_k, passes), _chunk(top_k)), levels, batch),
        scalars=[anchors],
        constants={"TOP_K": top_k, "CHUNK": _chunk(top_k), **({"PASSES": passes} if passes else {})},
        warps=SETTINGS["narrow_warps"],
    )


def _plan_rank(*inputs: Spec, top_k: int, passes: int, min_size: float) -> Launch:
    batch, anchors = inputs[0].shape
    levels = inputs[-2].shape[0] - 1
    return Launch(
        outputs=[Spec((batch, levels, top_k, 4), "fp32"), Spec((batch, levels, top_k), "fp32")],
        grid=(ceil_div(_most_survivors(anchors, top_k, passes), SETTINGS["rank_rows"]), levels, batch),
        scalars=[anchors],
        constants={
            "TOP_K": top_k,
            "CHUNK": _chunk(top_k),
            "PASSES": passes,
            "MIN_SIZE": min_size,
            "EMPTY": EMPTY,
            "ROWS": SETTINGS["rank_rows"],
            "COLUMNS": SETTINGS["rank_columns"],
        },
    )


NARROW_LOGITS = Plugin("RcnnNarrowLogits", kernels.narrow_logits, _plan_narrow, inputs=2, outputs=2)
NARROW_KEYS = Plugin("RcnnNarrowKeys", kernels.narrow_keys, _plan_narrow, inputs=3, outputs=2)
RANK_AND_DECODE = Plugin("RcnnRankAndDecode", kernels.rank_and_decode, _plan_rank, inputs=7, outputs=2)
PLUGINS = (NARROW_LOGITS, NARROW_KEYS, RANK_AND_DECODE)


def select_proposals(
    run: Run,
    objectness: Any,
    deltas: Any,
    anchors: Any,
    level_starts: Any,
    image_sizes: Any,
    *,
    top_k: int,
    min_size: float,
) -> Sequence[Any]:
    """Boxes [B, L, top_k, 4] and logits [B, L, top_k]. Logits and deltas may come in FP16."""
    survivors = run(NARROW_LOGITS, objectness, level_starts, top_k=top_k)
    passes = SETTINGS["narrow_passes"]
    for done in range(1, passes):
        survivors = run(NARROW_KEYS, *survivors, level_starts, top_k=top_k, passes=done)
    inputs = (*survivors, objectness, deltas, anchors, level_starts, image_sizes)
    return run(RANK_AND_DECODE, *inputs, top_k=top_k, passes=passes, min_size=min_size)
