"""The models that `train` offers, each with its recipe."""

from dataclasses import dataclass

from deploy_rcnn.config import ModelConfig, Resize
from deploy_rcnn.errors import UserError


@dataclass(frozen=True)
class Recipe:
    """How a preset trains."""

    pretrained: bool = True
    batch_size: int = 4
    learning_rate: float = 2e-4
    backbone_learning_rate: float = 1e-4
    box_samples: int = 512  # proposals an image that the box head learns from


@dataclass(frozen=True)
class Preset:
    config: ModelConfig
    recipe: Recipe


PRESETS = {
    "r50-fpn": Preset(ModelConfig(), Recipe()),
    "r18-fpn": Preset(
        ModelConfig(backbone="resnet18.a1_in1k", resize=Resize(608, 1024), pyramid_width=128, head_width=512),
        Recipe(batch_size=2, learning_rate=4e-4, backbone_learning_rate=1.5e-4, box_samples=128),
    ),
    "mobile": Preset(
        ModelConfig(
            backbone="mobilenetv3_large_100.ra_in1k",
            resize=Resize(320, 640),
            strides=(8, 16, 32),
            pyramid_width=64,
            anchor_sizes=((20, 32), (52, 80), (128, 208)),
            proposals_per_level=300,
            proposals=200,
            canonical_size=112,
            head_width=256,
        ),
        Recipe(batch_size=2, learning_rate=8e-4, backbone_learning_rate=3e-4, box_samples=96),
    ),
    "r50-c4": Preset(
        ModelConfig(
            resize=Resize(600, 1000, pad_multiple=1),
            strides=(16,),
            pyramid=False,
            pyramid_width=1024,
            anchor_sizes=((128, 256, 512),),
            proposals_per_level=6000,
            proposals=300,
            crop_size=14,
            residual_head=True,
        ),
        Recipe(batch_size=2, learning_rate=1e-4, box_samples=128),
    ),
    "tiny": Preset(
        ModelConfig(
            backbone="test_resnet",
            resize=Resize(128, 224),
            strides=(8, 16),
            pyramid_width=32,
            anchor_sizes=((24,), (48,)),
            proposals_per_level=100,
            proposals=50,
            crop_size=5,
            canonical_size=48,
            head_width=128,
        ),
        Recipe(pretrained=False, batch_size=8, learning_rate=3e-3, backbone_learning_rate=3e-3, box_samples=32),
    ),
}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise UserError(f"There is no preset '{name}'. Choose from {', '.join(PRESETS)}.")
    return PRESETS[name]


def recipe_for(config: ModelConfig) -> Recipe:
    """For a model that is already trained: the recipe of the preset that it is most like."""
    alike = (
        preset.recipe
        for preset in PRESETS.values()
        if (preset.config.backbone, preset.config.residual_head) == (config.backbone, config.residual_head)
    )
    return next(alike, PRESETS["r50-c4" if config.residual_head else "r50-fpn"].recipe)
