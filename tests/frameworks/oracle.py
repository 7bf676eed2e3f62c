"""Runs in another framework's own environment: `python oracle.py FRAMEWORK OUT CONFIG OVERRIDES BLOCKS IMAGE...`.

It makes a model with lively random weights, saves it as that framework does, and records what the framework finds:
in OUT/N.npz with the pixels that its network saw, and in OUT/results.json as COCO results.
"""

import json
import pickle
import re
import sys
from pathlib import Path

import cv2
import numpy as np
import torch

from tools.liven import liven

CLASSES = ("cat", "dog", "hen", "pig")


def keep_blocks(model, blocks):
    """Cut each of a ResNet's four stages down to its number in `blocks`. No framework's config has a setting for it."""
    for name, stage in list(model.named_modules()):
        if blocks and (found := re.search(r"\.(?:layer(\d)|res(\d))$", name)):
            del stage[blocks[int(found[1]) - 1 if found[1] else int(found[2]) - 2] :]


def detectron2(out, config, overrides, blocks, images):
    from detectron2 import model_zoo
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.engine import DefaultPredictor

    cfg = model_zoo.get_config(config)
    overrides = {"MODEL.DEVICE": "cpu", "MODEL.WEIGHTS": "", "MODEL.ROI_HEADS.NUM_CLASSES": len(CLASSES), **overrides}
    cfg.merge_from_list([item for pair in overrides.items() for item in pair])
    predictor = DefaultPredictor(cfg)
    keep_blocks(predictor.model, blocks)
    liven(predictor.model, lambda: predictor(cv2.imread(images[0])))
    (out / "config.yaml").write_text(cfg.dump())
    optimiser = torch.optim.SGD(predictor.model.parameters(), 0.1)
    DetectionCheckpointer(predictor.model, str(out), optimizer=optimiser).save("model", iteration=7)
    arrays = {name: tensor.numpy() for name, tensor in predictor.model.state_dict().items()}
    for level, anchors in enumerate(predictor.model.proposal_generator.anchor_generator.cell_anchors):
        arrays[f"proposal_generator.anchor_generator.cell_anchors.{level}"] = anchors.numpy()
    (out / "model.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, protocol=2))
    for path in images:
        image = cv2.imread(path)
        found = predictor(image)["instances"]
        pixels = predictor.aug.get_transform(image).apply_image(image)
        yield pixels, found.pred_boxes.tensor, found.scores, found.pred_classes


def mmdetection3(out, config, overrides, blocks, images):
    import mmdet
    from mmdet.apis import inference_detector, init_detector
    from mmengine import Config
    from mmengine.dataset import Compose
    from mmengine.logging import MessageHub

    cfg = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / config)
    cfg.test_dataloader.dataset.pipeline[1].scale = (480, 288)
    cfg.merge_from_dict({"model.roi_head.bbox_head.num_classes": len(CLASSES), **overrides})
    model = init_detector(cfg, device="cpu", palette="random")
    keep_blocks(model, blocks)
    liven(model, lambda: inference_detector(model, images[0]))
    hub = MessageHub.get_current_instance()
    hub.update_scalar("train/loss", 0.5)
    meta = {"cfg": cfg.pretty_text, "dataset_meta": {"classes": CLASSES}}
    torch.save({"meta": meta, "state_dict": model.state_dict(), "message_hub": hub.state_dict()}, out / "model.pth")
    for path in images:
        found = inference_detector(model, path).pred_instances
        pixels = Compose(cfg.test_dataloader.dataset.pipeline[:2])({"img_path": path})["img"]
        yield pixels, found.bboxes, found.scores, found.labels


def mmdetection2(out, config, overrides, blocks, images):
    import mmcv
    import mmdet
    from mmdet.apis import inference_detector, init_detector

    cfg = mmcv.Config.fromfile(str(Path(mmdet.__file__).parent / ".mim/configs" / config))
    cfg.data.test.pipeline[1].img_scale = (480, 288)
    cfg.merge_from_dict({"model.roi_head.bbox_head.num_classes": len(CLASSES), **overrides})
    model = init_detector(cfg, device="cpu")
    model.CLASSES = CLASSES
    keep_blocks(model, blocks)
    liven(model, lambda: inference_detector(model, images[0]))
    mmcv.runner.save_checkpoint(model, str(out / "model.pth"), meta={"config": cfg.pretty_text})
    for path in images:
        by_class = inference_detector(model, path)
        rows, labels = np.vstack(by_class), np.repeat(range(len(CLASSES)), list(map(len, by_class)))
        yield mmcv.imrescale(mmcv.imread(path), (480, 288)), rows[:, :4], rows[:, 4], labels


if __name__ == "__main__":
    framework, out, config, overrides, blocks, *images = sys.argv[1:]
    torch.manual_seed(0)
    results = []
    outputs = globals()[framework](Path(out), config, json.loads(overrides), json.loads(blocks), images)
    for number, (bgr, *found) in enumerate(outputs):
        boxes, scores, labels = map(np.asarray, found)
        np.savez(Path(out, f"{number}.npz"), pixels=bgr[..., ::-1], boxes=boxes, scores=scores, labels=labels)
        results += [
            {"image_id": number, "category_id": label + 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            for (x1, y1, x2, y2), score, label in zip(boxes.tolist(), scores.tolist(), labels.tolist(), strict=True)
        ]
    Path(out, "results.json").write_text(json.dumps(results))
