"""Each command as a whole process, and each Python entry point, on some input and on ten times as much.

python -m tools.interface_speed CHECKPOINT DATA OUT [PART...]

CHECKPOINT is a `mobile` model, and DATA the labelled folder that it was trained on. OUT is a new folder for scratch
files. The parts are `once`, `images`, `boxes`, `classes`, `overhead` and `python`.
"""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploy_rcnn import Detector, FastRCNN, ProposalGenerator, workflows
from deploy_rcnn.data import Dataset, read_dataset
from deploy_rcnn.preprocess import load_image, prepare
from deploy_rcnn.runtime.onnx_runtime import OnnxBackend
from deploy_rcnn.runtime.pipeline import padded
from tools import large_inputs
from tools.cpu_speed import side_by_side

IMAGES = 200
FEW_IMAGES = 50
# A process's peak starts at its parent's size, so a small one stands between.
LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
done = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
assert done.returncode in (0, 3), done.stderr
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


@dataclass(frozen=True)
class Given:
    checkpoint: Path
    onnx: Path
    dataset: Dataset
    out: Path

    @property
    def files(self) -> list[Path]:
        return [sample.image for sample in self.dataset.samples[:FEW_IMAGES]]


def timed(name: str, *words: object) -> None:
    command = [sys.executable, "-m", "deploy_rcnn", *map(str, words)]
    seconds, peak = map(float, subprocess.check_output([sys.executable, "-S", "-c", LAUNCHER, *command]).split())
    print(f"{name}: {seconds:.2f} s, {peak:.0f} MB", flush=True)


def network_alone(given: Given) -> Callable[[], object]:
    """The ONNX file on inputs that are ready."""
    backend = OnnxBackend(given.onnx, "cpu")
    inputs = [padded([prepare(file, backend.description.config.resize)]) for file in given.files]
    return lambda: [backend.infer(*pair) for pair in inputs]


def once(given: Given) -> None:
    onnx, out, image = given.onnx, given.out, given.files[0]
    timed("--help", "--help")
    timed("doctor", "doctor")
    timed("predict, one image", "predict", onnx, image)
    timed("predict, one image, checkpoint", "predict", given.checkpoint, image)
    timed(
        "predict, 20 photographs of 12 MP", "predict", onnx, large_inputs.photographs(out / "large", given.dataset, 20)
    )
    timed("export, mobile", "export", given.checkpoint, "-o", out / "again.onnx")
    large = large_inputs.lively_checkpoint(out / "r50.safetensors", "r50-fpn", 80, image)
    timed("export, r50-fpn", "export", large, "-o", out / "r50.onnx")
    for precision in ("fp16", "int8"):
        options = ("--precision", precision, "--data", given.dataset.path)
        timed(f"export, {precision}", "export", onnx, "-o", out / f"{precision}.onnx", *options)
    timed("build, mobile", "build", onnx, "-o", out / "model.engine")
    timed("build, r50-fpn", "build", out / "r50.onnx", "-o", out / "r50.engine")
    timed("bundle", "bundle", onnx, "-o", out / "bundle")
    timed("bench", "bench", onnx)
    timed("demo", "demo", "--out", out / "demo")


def images(given: Given) -> None:
    onnx, out = given.onnx, given.out
    for count in (IMAGES, 10 * IMAGES):
        folder = large_inputs.repeated(out / f"images{count}", given.dataset, count)
        commands = {
            "data": ("data", folder),
            "predict": ("predict", onnx, folder, "-o", out / "found.csv"),
            "predict --draw": ("predict", onnx, folder, "--draw", out / "drawn"),
            "predict, video": ("predict", onnx, large_inputs.film(out / "film.mp4", given.dataset, count)),
            "eval": ("eval", onnx, folder),
            "parity": ("parity", given.checkpoint, onnx, "--data", folder),
            "train": ("train", folder, "--out", out / f"run{count}", "--model", "tiny", "--epochs", 1),
        }
        for name, words in commands.items():
            timed(f"{name}, {count} images", *words)
    for share in (0.1, 1):
        timed(f"data, {share} of COCO's size", "data", large_inputs.like_coco(out / f"coco{share}x", share))


def _with_labels(given: Given, name: str, model: Path, boxes: int, classes: int) -> None:
    folder = large_inputs.with_random_boxes(given.out / name, given.files, boxes * len(given.files), classes)
    timed(f"data, {name}", "data", folder)
    timed(f"predict, {name}", "predict", model, folder, "--threshold", 0, "-o", given.out / "found.json")
    timed(f"eval, {name}", "eval", model, folder)
    timed(f"parity, {name}", "parity", model, model, "--data", folder)
    timed(f"train, {name}", "train", folder, "--out", folder / "run", "--model", "tiny", "--epochs", 1)


def boxes(given: Given) -> None:
    """As many labels an image as the model may find."""
    checkpoint = large_inputs.lively_checkpoint(given.out / "lively.safetensors", "mobile", 3, given.files[0])
    for count in (100, 1000):
        model = workflows.export(checkpoint, given.out / f"{count}.onnx", max_detections=count, proposals=2 * count)
        _with_labels(given, f"{count} boxes", model, count, 3)


def classes(given: Given) -> None:
    for count in (80, 800):
        checkpoint = large_inputs.lively_checkpoint(given.out / f"{count}.safetensors", "mobile", count, given.files[0])
        timed(f"export, {count} classes", "export", checkpoint, "-o", model := checkpoint.with_suffix(".onnx"))
        _with_labels(given, f"{count} classes", model, 20, count)


def overhead(given: Given) -> None:
    """Whole calls, with opening the model and reading the labels, beside the network on as many images."""
    turns = 20
    folder = large_inputs.repeated(given.out / "overhead", given.dataset, turns * FEW_IMAGES)
    network = network_alone(given)
    runs: dict[str, Callable[[], object]] = {
        "the network alone": lambda: [network() for _ in range(turns)],
        "predict": lambda: workflows.predict(given.onnx, folder, output=given.out / "found.csv", device="cpu"),
        "eval": lambda: workflows.evaluate(given.onnx, folder, device="cpu"),
    }
    times = side_by_side(runs, 3)
    for name, seconds in times.items():
        print(f"{name}, {turns * FEW_IMAGES} images: {seconds:.2f} s, {seconds / times['the network alone'] - 1:+.0%}")


def python(given: Given) -> None:
    files = given.files
    arrays = [np.asarray(load_image(file)) for file in files]
    detector, eager = Detector(given.onnx, "cpu"), Detector(given.checkpoint, "cpu")
    propose, classify = ProposalGenerator(given.checkpoint, "cpu"), FastRCNN(given.checkpoint, "cpu")
    found = [each.from_score(0.5) for each in detector(files)]
    proposals = [propose(file).boxes for file in files]
    runs: dict[str, Callable[[], object]] = {
        "the network alone": network_alone(given),
        "Detector, a list of files": lambda: detector(files),
        "Detector, file by file": lambda: list(map(detector, files)),
        "Detector, array by array": lambda: list(map(detector, arrays)),
        "Detector, checkpoint, a list of files": lambda: eager(files),
        "ProposalGenerator": lambda: list(map(propose, files)),
        "FastRCNN": lambda: list(map(classify, files, proposals)),
        "Detections.draw": lambda: [each.draw() for each in found],
    }
    for name, seconds in side_by_side(runs).items():
        print(f"{name}: {1000 * seconds / len(files):.1f} ms an image")


def main(checkpoint: str, data: str, out: str, *parts: str) -> None:
    Path(out).mkdir(parents=True)
    onnx = workflows.export(checkpoint, Path(out) / "model.onnx")
    for part in (once, images, boxes, classes, overhead, python):
        if part.__name__ in parts or not parts:
            part(Given(Path(checkpoint), onnx, read_dataset(Path(data)), Path(out)))


if __name__ == "__main__":
    main(*sys.argv[1:])
