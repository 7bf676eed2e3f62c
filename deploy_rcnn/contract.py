"""The names and constants that the PyTorch module, the ONNX file and the engine share.

Shape letters, here and everywhere:

    B images      H, W padded height and width    L pyramid levels   A anchors      F feature channels
    R proposals   P side of a crop                C classes          K detections   G, N groups, and boxes in each

A box is x1, y1, x2, y2 in pixels.
"""

IMAGES = "images"  # uint8 [B, H, W, 3]
IMAGE_SIZES = "image_sizes"  # int32 [B, 2]
INPUTS = (IMAGES, IMAGE_SIZES)

COUNT = "num_detections"  # int32 [B, 1]
BOXES = "detection_boxes"  # float32 [B, K, 4]
SCORES = "detection_scores"  # float32 [B, K]
CLASSES = "detection_classes"  # int32 [B, K]
OUTPUTS = (COUNT, BOXES, SCORES, CLASSES)

PYRAMID = "pyramid"  # pyramid_0, pyramid_1, ...: [B, F, H / stride, W / stride], finest first
OBJECTNESS = "objectness"  # [B, A]
DELTAS = "deltas"  # [B, A, 4]
PROPOSAL_COUNT = "num_proposals"  # int32 [B, 1]
PROPOSALS = "proposals"  # [B, R, 4]
CROPS = "crops"  # [B, R, P, P, F]
CLASS_LOGITS = "class_logits"  # [B, R, C + 1], the background last
BOX_DELTAS = "box_deltas"  # [B, R, C, 4]

OPSET = 18
OP_DOMAIN = "deploy_rcnn"
SELECT_PROPOSALS = "SelectProposals"
BATCHED_NMS = "BatchedNms"
ROI_ALIGN = "MultiLevelRoiAlign"
ROI_POOL = "MultiLevelRoiPool"  # in place of the last, in a model with max pooling


NORMALISED = "normalised"  # [B, 3, H, W]: what the first layer reads
LAYER = "layer "  # before a layer's path, it names that layer's output: after its norm, and before its activation


def given(name: str) -> str:
    """The input that stands in for a stage's tensor, where the stages are tried one by one."""
    return f"given_{name}"


def pyramid_names(levels: int) -> list[str]:
    return [f"{PYRAMID}_{level}" for level in range(levels)]


def stage_tensors(levels: int) -> dict[str, list[str]]:
    """The stages before the detections, in order, each with the tensors that show it."""
    return {
        "pyramid": pyramid_names(levels),
        "objectness and deltas": [OBJECTNESS, DELTAS],
        "proposals": [PROPOSAL_COUNT, PROPOSALS],
        "crops": [CROPS],
        "head outputs": [CLASS_LOGITS, BOX_DELTAS],
    }


def stage_names(levels: int) -> list[str]:
    return [name for names in stage_tensors(levels).values() for name in names]
