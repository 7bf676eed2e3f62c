"""Each command as a whole process, on some input and on ten times as much.

python -m tools.interface_speed MODEL.onnx DATA OUT

MODEL is a `mobile` export, and DATA the labelled folder that it was trained on. OUT is for scratch files.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from deploy_rcnn import Detector, workflows
from deploy_rcnn.data import Sample, read_dataset

IMAGES = 50
COCO_IMAGES = 120_000
COCO_BOXES = 860_000


def timed(name: str, *words: object, program: tuple[str, ...] = ("-m", "deploy_rcnn")) -> None:
    """A new process is asked for its own peak, since its parent's would be counted in otherwise."""
    started = time.perf_counter()
    launcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); "
    launcher += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss // 1024)"
    peak = subprocess.check_output([sys.executable, "-S", "-c", launcher, sys.executable, *program, *map(str, words)])
    print(f"{name}: {time.perf_counter() - started:.2f} s, {int(peak)} MB", flush=True)


def write_coco(folder: Path, sources: list[Path], annotations: list[dict], classes: list[str]) -> Path:
    """The images are links."""
    folder.mkdir(parents=True)
    for number, source in enumerate(sources):
        os.symlink(source.absolute(), f"{folder}/{number}.jpg")  # noqa: PTH211
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in range(len(sources))]
    categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
    with (folder / "labels.json").open("w") as file:
        file.write(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return folder


def repeated(folder: Path, samples: list[Sample], classes: list[str]) -> Path:
    annotations = [
        {"image_id": number, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for number, sample in enumerate(samples)
        for (x1, y1, x2, y2), label in zip(sample.boxes.tolist(), sample.labels.tolist(), strict=True)
    ]
    return write_coco(folder, [sample.image for sample in samples], annotations, classes)


def large_coco(folder: Path, share: float) -> Path:
    """As COCO's training set, with a polygon of 12 points for each box."""
    rng = np.random.default_rng(0)
    count = int(share * COCO_IMAGES)
    outline = rng.uniform(0, 480, 24).round(2).tolist()
    annotations = [
        {"id": n, "image_id": n % count, "category_id": n % 80, "bbox": box, "iscrowd": 0, "segmentation": [outline]}
        for n, box in enumerate(rng.uniform(1, 240, (int(share * COCO_BOXES), 4)).round(2).tolist())
    ]
    Image.new("RGB", (640, 480)).save(blank := folder.with_suffix(".jpg"))
    return write_coco(folder, [blank] * count, annotations, [f"class {number}" for number in range(80)])


def main(model: Path, data: Path, out: Path) -> None:
    dataset = read_dataset(data)
    some = dataset.samples[:IMAGES]
    classes = list(dataset.classes)
    timed("--help", "--help")
    timed("predict, one image", "predict", model, some[0].image)
    timed("export in fp16", "export", model, "-o", out / "half.onnx", "--precision", "fp16")
    timed("bundle", "bundle", model, "-o", out / "bundle")
    for times in (1, 10):
        folder = repeated(out / f"x{times}", some * times, classes)
        count = times * len(some)
        timed(f"data, {count} images", "data", folder)
        timed(f"predict, {count} images", "predict", model, folder, "-o", out / "found.csv")
        timed(f"eval, {count} images", "eval", model, folder)
        if times == 1:
            timed(f"parity, {count} images", "parity", model, model, "--data", folder)

    network = workflows.bench(model, data=folder, device="cpu")[0].timing.parts["network"].median_ms
    with Detector(model, "cpu") as detector:
        files = [sample.image for sample in some * 4]
        for name, run in (("a list", lambda: detector(files)), ("one by one", lambda: list(map(detector, files)))):
            started = time.perf_counter()
            run()
            each = 1000 * (time.perf_counter() - started) / len(files)
            print(f"Detector, {name}: {each:.1f} ms an image, {each / network - 1:+.0%} on the network's {network:.1f}")

    # Without the images: their sizes are taken as known, and all else is as in any command.
    script = "import sys, pathlib; from deploy_rcnn.data import read_dataset, records; "
    script += "records.upright_size = lambda _: (480, 640); read_dataset(pathlib.Path(sys.argv[1]))"
    for share in (0.1, 1):
        timed(
            f"reading COCO, {int(share * COCO_IMAGES)} images",
            large_coco(out / f"coco{share}x", share),
            program=("-c", script),
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
