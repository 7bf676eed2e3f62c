"""MMDetection 2 and 3: ResNet and ResNeXt with FPN, with the class names and the config that the checkpoint holds."""

from pathlib import Path
from typing import Any

from torch import Tensor

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import ImportHints
from deploy_rcnn.importers.mmdetection_pipeline import PIXELS, read_pixels, read_resize
from deploy_rcnn.importers.python_config import read_python_config
from deploy_rcnn.importers.settings import ABOVE_ZERO, Settings
from deploy_rcnn.importers.weights import Foreign, Weights, layer_settings
from deploy_rcnn.text_files import MAX_CONFIG_BYTES, read_limited

MARK = "rpn_head.rpn_"
HEAD = "model.roi_head.bbox_head"
CROPS = "model.roi_head.bbox_roi_extractor"
ANCHORS = "model.rpn_head.anchor_generator"
SUPPORTED = {  # the first value is MMDetection's default
    "model.type": ("FasterRCNN", "MaskRCNN"),
    "model.data_preprocessor.type": ("DetDataPreprocessor",),
    "model.backbone.type": ("ResNet", "ResNeXt"),
    "model.backbone.strides": ([1, 2, 2, 2],),
    "model.backbone.dilations": ([1, 1, 1, 1],),
    "model.backbone.avg_down": (False,),
    "model.backbone.conv_cfg": (None,),
    "model.backbone.norm_cfg.type": ("BN", "SyncBN", "MMSyncBN"),
    "model.backbone.norm_cfg.eps": (1e-5,),
    "model.neck.type": ("FPN",),
    "model.neck.start_level": (0,),
    "model.neck.num_outs": (5,),
    "model.neck.add_extra_convs": (False,),
    "model.neck.act_cfg": (None,),
    "model.neck.conv_cfg": (None,),
    "model.neck.norm_cfg.eps": (1e-5,),
    "model.neck.upsample_cfg.mode": ("nearest",),
    "model.rpn_head.type": ("RPNHead",),
    "model.rpn_head.bbox_coder.target_stds": ([1, 1, 1, 1],),
    "model.rpn_head.loss_cls.use_sigmoid": (True,),
    f"{ANCHORS}.type": ("AnchorGenerator",),
    f"{ANCHORS}.strides": ([4, 8, 16, 32, 64],),
    f"{ANCHORS}.center_offset": (0,),
    f"{ANCHORS}.centers": (None,),
    f"{ANCHORS}.octave_base_scale": (None,),
    "model.roi_head.type": ("StandardRoIHead",),
    f"{CROPS}.type": ("SingleRoIExtractor",),
    f"{CROPS}.featmap_strides": ([4, 8, 16, 32],),
    f"{CROPS}.roi_layer.type": ("RoIAlign",),
    f"{CROPS}.roi_layer.pool_mode": ("avg",),
    f"{HEAD}.type": ("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "ConvFCBBoxHead"),
    f"{HEAD}.conv_cfg": (None,),
    f"{HEAD}.norm_cfg.eps": (1e-5,),
    f"{HEAD}.cls_predictor_cfg.type": ("Linear",),
    f"{HEAD}.loss_cls.type": ("CrossEntropyLoss", "FocalLoss"),
    **{
        f"{stage}.bbox_coder.{key}": (value,)
        for stage in ("model.rpn_head", HEAD)
        for key, value in {
            "type": "DeltaXYWHBBoxCoder",
            "target_means": [0] * 4,
            "clip_border": True,
            "add_ctr_clamp": False,
        }.items()
    },
    **{
        f"test_cfg.{stage}.nms.{key}": (value,)
        for stage in ("rpn", "rcnn")
        for key, value in (("type", "nms"), ("class_agnostic", False))
    },
    "test_cfg.rpn.nms_across_levels": (False,),
    "test_cfg.rpn.min_bbox_size": (0,),
}


def read_mmdetection(path: Path, tensors: dict[str, Tensor], content: Any, hints: ImportHints) -> Foreign:
    several = any(name.startswith(MARK + "conv.0.") for name in tensors)
    names: dict[str, Any] = {
        r"pyramid\.laterals\.(\d)\.norm": r"neck.lateral_convs.\1.bn",
        r"pyramid\.laterals\.(\d)": r"neck.lateral_convs.\1.conv",
        r"pyramid\.outputs\.(\d)\.norm": r"neck.fpn_convs.\1.bn",
        r"pyramid\.outputs\.(\d)": r"neck.fpn_convs.\1.conv",
        r"rpn\.trunk\.(\d+)": lambda n: MARK + (f"conv.{n // 2}.conv" if several or n else "conv"),
        r"rpn\.objectness": MARK + "cls",
        r"rpn\.deltas": MARK + "reg",
        r"box_head\.convolutions\.(\d+)\.norm": lambda n: f"roi_head.bbox_head.shared_convs.{n // 2}.bn",
        r"box_head\.convolutions\.(\d+)(?!\.conv1)": lambda n: f"roi_head.bbox_head.shared_convs.{n // 2}.conv",
        r"box_head\.trunk\.(\d+)": lambda n: f"roi_head.bbox_head.shared_fcs.{n // 2}",
        r"box_head\.logits": "roi_head.bbox_head.fc_cls",
        r"box_head\.deltas": "roi_head.bbox_head.fc_reg",
    }
    weights = Weights(path, tensors, names)
    remarks = weights.leave_out_heads(r"roi_head\.mask_head", hints.boxes_only)
    meta = content.get("meta") or {}
    cfg = _settings(path, meta, hints)
    for setting, supported in SUPPORTED.items():
        cfg.choice(setting, *supported)
    if not weights.has("pyramid.laterals.0"):
        raise UserError(f"{path} has no feature pyramid. Of MMDetection's models, only those with FPN are supported.")
    style = cfg.choice("model.backbone.style", "pytorch", "caffe")
    mean, std, rgb = read_pixels(cfg, style)
    bases = cfg.find(f"{ANCHORS}.base_sizes") or (4, 8, 16, 32, 64)
    stds = cfg.get(f"{HEAD}.bbox_coder.target_stds", [0.1, 0.1, 0.2, 0.2])
    layer = f"{CROPS}.roi_layer"
    rpn = "test_cfg.rpn"
    rcnn = "test_cfg.rcnn"
    config = ModelConfig(
        **layer_settings(weights, stride_in_1x1=style == "caffe"),
        resize=read_resize(cfg, hints),
        pixel_mean=tuple(mean if rgb else mean[::-1]),
        pixel_std=tuple(std if rgb else std[::-1]),
        anchor_sizes=tuple(tuple(base * scale for scale in cfg.get(f"{ANCHORS}.scales", [8])) for base in bases),
        anchor_ratios=tuple(cfg.get(f"{ANCHORS}.ratios", [0.5, 1, 2])),
        limit_shrinking=True,
        proposals_per_level=cfg.get(f"{rpn}.nms_pre", 1000),
        proposals=cfg.get(f"{rpn}.max_per_img", 1000, f"{rpn}.max_num", f"{rpn}.nms_post"),
        proposal_nms_iou=cfg.get(f"{rpn}.nms.iou_threshold", 0.7, f"{rpn}.nms_thr"),
        min_proposal_size=ABOVE_ZERO,
        crop_size=cfg.get(f"{layer}.output_size", 7, f"{layer}.out_size"),
        sampling_ratio=cfg.get(f"{layer}.sampling_ratio", 0, f"{layer}.sample_num"),
        aligned=cfg.choice(f"{layer}.aligned", True, False),
        canonical_size=4 * (cfg.find(f"{CROPS}.finest_scale") or 56),
        delta_weights=(1 / stds[0], 1 / stds[1], 1 / stds[2], 1 / stds[3]),
        score_threshold=cfg.get(f"{rcnn}.score_thr", 0.05),
        nms_iou=cfg.get(f"{rcnn}.nms.iou_threshold", 0.5, f"{rcnn}.nms.iou_thr"),
        min_detection_size=0,
        max_detections=cfg.get(f"{rcnn}.max_per_img", 100),
    )
    stored = Settings(path, meta)
    classes = stored.find("dataset_meta.classes") or stored.find("dataset_meta.CLASSES") or stored.find("CLASSES")
    classes = (classes,) if isinstance(classes, str) else classes and tuple(classes)  # ("cat") is a common slip
    by_size = not cfg.choice(f"{ANCHORS}.scale_major", True, False)
    return Foreign("MMDetection", weights, config, classes, remarks + cfg.remarks(), not rgb, anchors_by_size=by_size)


def _settings(path: Path, meta: dict[str, Any], hints: ImportHints) -> Settings:
    source = Path(hints.config or path)
    text = read_limited(source, MAX_CONFIG_BYTES) if hints.config else meta.get("cfg") or meta.get("config")
    if text:
        cfg = Settings(source, read_python_config(text, source))
        if not cfg.find("model.rpn_head"):
            raise UserError(f"The config in {source} describes no model with an RPN.")
        if hints.variant:
            raise UserError(f"The config in {source} gives the style, so --variant has no use.")
        cfg.tree["test_cfg"] = cfg.find("model.test_cfg") or cfg.find("test_cfg")  # version 2 began with it outside
        return cfg
    if hints.variant not in PIXELS:
        raise UserError(
            f"{path} is from MMDetection and holds no config. Give it with --config; or, for the standard settings, "
            "give the backbone's style with --variant pytorch or --variant caffe."
        )
    return Settings(path, {"model": {"backbone": {"style": hints.variant}}})
