"""The launch that makes the final NMS's candidates. It serves PyTorch alone: TensorRT fuses these layers itself."""

from collections.abc import Sequence

from rcnn_plugins import EMPTY
from rcnn_plugins import candidates_kernels as kernels
from rcnn_plugins.plugin import Launch, Plugin, Spec, ceil_div, power_of_two
from rcnn_plugins.tuning import SETTINGS

MAX_TILE_CLASSES = 128


def _plan(
    *inputs: Spec, weights: Sequence[float], limit_shrinking: bool, score_threshold: float, min_size: float
) -> Launch:
    batch, rows, classes, _ = inputs[1].shape
    return Launch(
        outputs=[Spec((batch, classes, rows, 4), "fp32"), Spec((batch, classes, rows), "fp32")],
        grid=(ceil_div(rows, SETTINGS["decode_rows"]), 1, batch),
        constants={
            "R": rows,
            "C": classes,
            **dict(zip(("WX", "WY", "WW", "WH"), map(float, weights), strict=True)),
            "LIMIT_SHRINKING": limit_shrinking,
            "SCORE_THRESHOLD": score_threshold,
            "MIN_SIZE": min_size,
            "EMPTY": EMPTY,
            "ROWS": SETTINGS["decode_rows"],
            "CLASSES": min(MAX_TILE_CLASSES, power_of_two(classes)),
        },
    )


SCORE_AND_DECODE = Plugin("RcnnScoreAndDecode", kernels.score_and_decode, _plan, inputs=5, outputs=2)
