"""From the box head's outputs to the input of the final NMS, in one launch: softmax, decode, clip, filter."""

import triton
import triton.language as tl

from rcnn_plugins.decoding_kernels import decode_axis, store_corners


@triton.jit
def score_and_decode(
    logits: tl.tensor,
    deltas: tl.tensor,
    proposals: tl.tensor,
    counts: tl.tensor,
    image_sizes: tl.tensor,
    boxes: tl.tensor,
    scores: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
    WX: tl.constexpr,
    WY: tl.constexpr,
    WW: tl.constexpr,
    WH: tl.constexpr,
    LIMIT_SHRINKING: tl.constexpr,
    SCORE_THRESHOLD: tl.constexpr,
    MIN_SIZE: tl.constexpr,
    EMPTY: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Only a box that scores above the threshold is decoded and written, since NMS reads no other."""
    image = tl.program_id(2).to(tl.int64)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    real = rows < tl.load(counts + image)
    own_logits = logits + (image * R + rows) * (C + 1)
    highest = tl.load(own_logits + C, real, other=0).to(tl.float32)  # the background's, to start with
    total = tl.full([ROWS, 1], 1.0, tl.float32)
    for start in range(0, C, CLASSES):
        classes = (start + tl.arange(0, CLASSES))[None, :]
        values = tl.load(own_logits + classes, real & (classes < C), other=float("-inf")).to(tl.float32)
        higher = tl.maximum(highest, tl.max(values, 1, keep_dims=True))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(values - higher), 1, keep_dims=True)
        highest = higher

    height = tl.load(image_sizes + 2 * image)
    width = tl.load(image_sizes + 2 * image + 1)
    for start in range(0, C, CLASSES):
        classes = (start + tl.arange(0, CLASSES))[None, :]
        values = tl.load(own_logits + classes, real & (classes < C), other=float("-inf")).to(tl.float32)
        score = tl.exp(values - highest) / total
        wanted = score > SCORE_THRESHOLD
        moves = deltas + 4 * ((image * R + rows) * C + classes)
        references = proposals + 4 * (image * R + rows + 0 * classes)
        x1, x2 = decode_axis(moves, references, width, wanted, WX, WW, LIMIT_SHRINKING)
        y1, y2 = decode_axis(moves + 1, references + 1, height, wanted, WY, WH, LIMIT_SHRINKING)
        wanted = wanted & (x2 - x1 >= MIN_SIZE) & (y2 - y1 >= MIN_SIZE)
        slots = (image * C + classes) * R + rows
        tl.store(scores + slots, tl.where(wanted, score, EMPTY), (rows < R) & (classes < C))
        store_corners(boxes + 4 * slots, x1, y1, x2, y2, wanted)
