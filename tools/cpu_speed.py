"""Our ONNX files beside torchvision's, and `optimize` beside eager torchvision, on this machine's CPU.

python -m tools.cpu_speed DATA OUT [PART...]

DATA is a labelled data set. The weights that are fine-tuned on it stay in OUT for the next run. The parts are `peer`,
`optimize`, `accuracy` and `presets`.
"""

import json
import logging
import multiprocessing
import random
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from deploy_rcnn import Detector, ImportHints, workflows
from deploy_rcnn.config import Resize
from deploy_rcnn.data import Dataset, read_dataset
from deploy_rcnn.preprocess import load_image, prepare
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.runtime.pipeline import padded

TRAINING_SIDES = (288, 384)  # ResNet-50 is fine-tuned small, to take minutes and not hours
ROUNDS = 5


def side_by_side(runs: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """Median seconds. They take turns, so that a drift in the machine's speed falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def _fine_tuned(path: Path, make: Callable[[], Any], dataset: Dataset, steps: int, rate: float) -> Any:
    import torch

    from tools.fine_tuning import fine_tune

    random.seed(0)
    torch.manual_seed(0)
    model = make()
    if not path.exists():
        torch.save(fine_tune(model, dataset, steps, rate).state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval()


def _session(path: Path, profiled: bool = False) -> Any:
    """Plain ONNX Runtime, whose idle threads leave the cores to the next session."""
    import onnxruntime  # after deploy_rcnn, which turns its telemetry off

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.enable_profiling = profiled
    options.profile_file_prefix = str(path)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _peak_megabytes(path: Path, feeds: dict[str, np.ndarray]) -> int:
    session = _session(path)
    for _ in range(3):
        session.run(None, feeds)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def peer(dataset: Dataset, out: Path) -> None:
    import torch

    from tools.fine_tuning import resnet_detector

    make = partial(resnet_detector, "resnet50.a1_in1k", len(dataset.classes), *TRAINING_SIDES)
    model = _fine_tuned(out / "resnet50.pth", make, dataset, 400, 2e-4)
    files = {name: out / f"resnet50-{name}.onnx" for name in ("torchvision", "fp32", "int8")}
    workflows.export(model, files["fp32"], classes=dataset.classes)
    workflows.export(files["fp32"], files["int8"], precision="int8", data=dataset.path)

    image = prepare(dataset.samples[0].image, Resize(method="torchvision"))
    ours = dict(zip(("images", "image_sizes"), padded([image]), strict=True))
    theirs = {"image": image.pixels.transpose(2, 0, 1).astype(np.float32) / 255}
    model.transform.min_size = (800,)
    model.transform.max_size = 1333
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = ([torch.tensor(theirs["image"])],)
        torch.onnx.export(model, example, files["torchvision"], input_names=["image"], opset_version=17, dynamo=False)

    feeds = {name: theirs if name == "torchvision" else ours for name in files}
    runs: dict[str, Any] = {name: partial(_session(path).run, None, feeds[name]) for name, path in files.items()}
    times = side_by_side(runs)
    for name, path in files.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peak = fresh.submit(_peak_megabytes, path, feeds[name]).result()
        first = runs[name]()[0]
        found = len(first) if name == "torchvision" else first.item()
        print(f"{name}: {times[name]:.3f} s, {times['torchvision'] / times[name]:.2f}x, {peak} MB, {found} detections")
    print(f"dense layers' share of our FP32 time: {_dense_share(files['fp32'], ours):.1%}")


def _dense_share(path: Path, feeds: dict[str, np.ndarray]) -> float:
    session = _session(path, profiled=True)
    for _ in range(2):
        session.run(None, feeds)
    events = json.loads((profile := Path(session.end_profiling())).read_text())
    profile.unlink()
    last = [event for event in events if event["name"] == "model_run"][-1]
    dense = (x for x in events if x["ts"] >= last["ts"] and x["args"].get("op_name", "").endswith(("Conv", "Gemm")))
    return sum(event["dur"] for event in dense) / last["dur"]


def optimize(dataset: Dataset, out: Path) -> None:
    import torch
    from torchvision.transforms.functional import to_tensor

    from tools.fine_tuning import mobilenet_detector

    weights = out / "mobilenet.pth"
    model = _fine_tuned(weights, partial(mobilenet_detector, len(dataset.classes)), dataset, 500, 4e-4)
    hints = ImportHints(classes=dataset.classes, variant="800")
    started = time.perf_counter()
    result = workflows.optimize(weights, out / "optimized.onnx", data=dataset.path, hints=hints, device="cpu")
    winner = next(trial for trial in result.trials if trial.chosen)
    print(f"found in {time.perf_counter() - started:.0f} s: {winner}")
    print(f"drop {winner.ap_drop:.2f} {result.chosen_by}; {winner.confirmed_drop:.2f} {result.confirmed_by}")
    files = [sample.image for sample in dataset.samples[:8]]
    detector = Detector(result.path, "cpu")
    with torch.no_grad():
        times = side_by_side(
            {
                "torchvision": lambda: [model([to_tensor(load_image(file))]) for file in files],
                "ours": lambda: [detector(file) for file in files],
            }
        )
    theirs, ours = (1000 * seconds / len(files) for seconds in times.values())
    print(f"an image file: {ours:.1f} ms against {theirs:.1f}, {theirs / ours:.2f}x")


def accuracy(dataset: Dataset, out: Path) -> None:
    """The gate sees the validation split, and these are scores on the test split."""
    from deploy_rcnn.workflows.training import learn_only

    for name, options in {"mobile": {"minutes": 10}, "r18-fpn": {"epochs": 3, "short_side": 256}}.items():
        if not (checkpoint := out / name / "best.safetensors").exists():
            learn_only(dataset.path, out / name, model=name, **options)  # type: ignore[arg-type]
        files = {"fp32": workflows.export(checkpoint, out / f"{name}-fp32.onnx")}
        for precision in ("fp16", "int8"):
            path = out / f"{name}-{precision}.onnx"
            files[precision] = workflows.export(files["fp32"], path, precision=precision, data=dataset.path)
        scores = {key: workflows.evaluate(path, dataset.path, device="cpu").metrics.ap for key, path in files.items()}
        print(name, "AP:", ", ".join(f"{key} {100 * ap:.2f}" for key, ap in scores.items()), flush=True)


def presets(dataset: Dataset, out: Path) -> None:
    """Milliseconds an image in the network alone, with lively random weights and every layer that can be in INT8."""
    from deploy_rcnn.export import to_onnx
    from deploy_rcnn.precision.gate import Evidence
    from deploy_rcnn.precision.reduction import Reduction
    from deploy_rcnn.runtime.onnx_runtime import OnnxBackend
    from tools.large_inputs import lively_model

    source = dataset.samples[0].image
    for name, preset in PRESETS.items():
        resize = preset.config.resize
        graph = to_onnx(lively_model(name, len(dataset.classes), source))
        backends = {"fp32": OnnxBackend(graph, "cpu")}
        backends["int8"] = OnnxBackend(Reduction(graph, Evidence([source], [])).int8_without([]), "cpu")
        for scale, batch in product((0.5, 1), (1, 8)):
            image = prepare(source, resize.scaled(scale))
            runs: dict[str, Any] = {key: partial(x.infer, *padded([image] * batch)) for key, x in backends.items()}
            times = side_by_side(runs, 1 if name.startswith("r") else 10)
            cells = ", ".join(f"{key} {1000 * seconds / batch:.1f}" for key, seconds in times.items())
            print("{} {}x{}".format(name, *image.input_size), f"batch {batch}: {cells}", flush=True)


def main(data: str, out: str, *parts: str) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("deploy_rcnn").setLevel(logging.INFO)
    Path(out).mkdir(parents=True, exist_ok=True)
    for part in (peer, optimize, accuracy, presets):
        if part.__name__ in parts or not parts:
            part(read_dataset(Path(data)), Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
