"""Fine-tune torchvision's own detector, and score it and its import from the image files, each resizing its own way.

python -m tools.import_accuracy DATA OUT
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.transforms.functional import to_tensor

from deploy_rcnn import Detections, ImportHints, workflows
from deploy_rcnn.data import Sample, read_dataset
from deploy_rcnn.preprocess import load_image
from deploy_rcnn.validate.metrics import average_precision
from tools.fine_tuning import fine_tune, resnet_detector

STEPS = 300
MIN_SIZE = 300
MAX_SIZE = 500


@torch.no_grad()
def detect(model: FasterRCNN, sample: Sample, classes: tuple[str, ...]) -> Detections:
    (found,) = model([to_tensor(load_image(sample.image))])
    return Detections(found["boxes"].numpy(), found["scores"].numpy(), found["labels"].numpy() - 1, classes)


def main(data: Path, out: Path) -> None:
    random.seed(0)
    torch.manual_seed(0)
    dataset = read_dataset(data)
    model = resnet_detector("resnet18.tv_in1k", len(dataset.classes), MIN_SIZE, MAX_SIZE)
    model = fine_tune(model, dataset, STEPS)
    split, samples = dataset.split_to_score(None)
    out.mkdir(parents=True)
    torch.save(model.state_dict(), out / "model.pth")
    results = [detect(model, sample, dataset.classes) for sample in samples]
    rows = [
        {"image_id": sample.image_id, "category_id": dataset.category_ids[label], "bbox": box, "score": score}
        for sample, found in zip(samples, results, strict=True)
        for box, score, label in zip(
            np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]]).tolist(),
            found.scores.tolist(),
            found.labels,
            strict=True,
        )
    ]
    (out / "results.json").write_text(json.dumps(rows))

    hints = ImportHints(classes=dataset.classes, min_size=MIN_SIZE, max_size=MAX_SIZE)
    onnx = workflows.export(out / "model.pth", out / "model.onnx", hints=hints)
    print(f"{split} AP of torchvision: {average_precision(samples, results, dataset.classes).ap:.4f}")
    print(f"{split} AP of the ONNX file: {workflows.evaluate(onnx, data).metrics.ap:.4f}")
    for name, checked in (
        ("its results file", workflows.parity(out / "results.json", onnx, data=data)),
        ("the real model", workflows.parity(out / "model.pth", onnx, data=[s.image for s in samples], hints=hints)),
    ):
        print(f"against {name}: {checked.verdict}. {checked.comparisons[0].summary}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
