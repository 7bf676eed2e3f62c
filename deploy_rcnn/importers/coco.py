"""The classes of COCO, which the published models were trained on."""

from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

_BY_ID = list(enumerate(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]))[1:]

COCO_IDS = {name: number for number, name in _BY_ID if name != "N/A"}
COCO_CLASSES = tuple(COCO_IDS)

COCO_SLOTS = tuple(name if name in COCO_IDS else f"unused {number}" for number, name in _BY_ID)
"""torchvision has an output for every id up to 90, ten of which COCO does not use."""
