"""The whole detector, beside torchvision's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from deploy_rcnn import Detector, contract, workflows
from deploy_rcnn.config import ModelConfig, Size
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.description import Description
from deploy_rcnn.folders import find_images
from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.ops import kernels
from deploy_rcnn.presets import PRESETS
from deploy_rcnn.run_files import BEST
from deploy_rcnn.workflows.training import learn_only
from tools.gpu_check.setting import Row, Setting
from tools.liven import liven
from tools.training_speed import steps


def _ours(setting: Setting, model: FasterRCNN, precision: str, batch: int = 1, size: Size | None = None) -> Row:
    with TorchBackend(model, setting.device, precision=precision) as backend:
        run = partial(backend.forward, *setting.as_inputs(backend, batch, size))
        return {"ms": setting.graph_milliseconds(run), "detections": run()[0][contract.COUNT].float().mean().item()}


@torch.no_grad()
def network(setting: Setting) -> Iterator[Row]:
    """From pixels on the GPU to detections. Each speedup is over the best that the peer has done so far."""
    peer, model = setting.models()
    targets = {1: 4.0, setting.batch: 2.5}
    ours = {batch: _ours(setting, model, "fp16", batch) for batch in targets}
    yield {"what": "batch 1, fp16", **ours[1], **setting.judged("2.5 ms", ours[1]["ms"] <= 2.5)}
    for precision in ("bf16", "fp32"):
        yield {"what": f"batch 1, {precision}", **_ours(setting, model, precision)}
    best: dict[int, float] = {}
    for way in ("autocast, channel-last", "also with torch.compile"):
        for batch, target in targets.items():
            run = partial(peer, [setting.as_floats(setting.pixels(seed=seed)) for seed in range(batch)])
            with torch.autocast(setting.device, torch.float16):
                took = setting.milliseconds(run)
                found = len(run()[0]["boxes"])
            best[batch] = min(took, best.get(batch, took))
            what = f"batch {batch}, fp16; torchvision {way}"
            yield setting.against(what, ours[batch]["ms"], best[batch], target, this_way_ms=took, peer_detections=found)
        for dense in (peer.backbone, peer.rpn.head):  # the rest has shapes that depend on the data
            dense.compile(dynamic=False, backend="inductor" if setting.on_gpu else "eager")


def folder(setting: Setting) -> Iterator[Row]:
    peer, model = setting.models()
    count = 256 if setting.on_gpu else 2

    @torch.no_grad()
    def plain_loop(files: list[Path]) -> list[Any]:
        results = (peer([to_tensor(Image.open(file).convert("RGB")).to(setting.device)])[0] for file in files)
        return [{name: x.cpu() for name, x in found.items()} for found in results]

    with TemporaryDirectory() as place:
        write_shapes(Path(place), {"images": count}, (480, 640))
        save_checkpoint(model, checkpoint := Path(place, "model.safetensors"))
        files = find_images(Path(place))
        some = files[: max(1, count // 8)]
        theirs = setting.milliseconds(partial(plain_loop, some)) / len(some)
        for precision, target in (("fp16", 4), ("fp32", None)):
            with Detector(checkpoint, setting.device, precision=precision) as detector:
                took = setting.milliseconds(partial(detector, files)) / count
            yield setting.against(f"a 640x480 JPEG file of a folder, {precision}", took, theirs, target)


def accuracy(setting: Setting) -> Iterator[Row]:
    counts, epochs = ({"train": 480, "val": 16, "test": 200}, 6) if setting.on_gpu else ({"train": 8, "val": 2}, 1)
    with TemporaryDirectory() as place, kernels.chosen("cpu", False):
        write_shapes(data := Path(place, "data"), counts)
        learn_only(data, run := Path(place, "run"), model="tiny", epochs=epochs, device=setting.device)
        ap = {
            precision: workflows.evaluate(run / BEST, data, device=setting.device, precision=precision).metrics.ap
            for precision in ("fp32", "fp16", "bf16")
        }
    close = ap["fp32"] > 0.5 and abs(ap["fp16"] - ap["fp32"]) <= 0.002
    yield {"what": "AP of tiny on drawn images", **ap, **setting.judged("fp16 within 0.002", close)}


def training(setting: Setting) -> Iterator[Row]:
    for batch in (2, setting.batch) if setting.on_gpu else (1,):
        runs = steps(setting.device, setting.backbone, setting.size, batch, setting.proposals)
        ours, *peers = (setting.milliseconds(step, 4 if setting.on_gpu else 1) for step in runs.values())
        yield setting.against(f"a training step, batch {batch}", ours, min(peers), 2)


def untuned(setting: Setting) -> Iterator[Row]:
    small = PRESETS["tiny"].config.adjusted(proposals=setting.proposals)
    standard, mobile = (ModelConfig(), PRESETS["mobile"].config) if setting.on_gpu else (small, small)
    height, width = setting.size
    many = 1203 if setting.on_gpu else 9
    cases: dict[str, tuple[ModelConfig, int, Size]] = {
        "the standard": (standard, setting.classes, setting.size),
        "mobile at 320": (mobile, setting.classes, (320, 320) if setting.on_gpu else (height, height)),
        "a square input": (standard, setting.classes, (width, width)),
        "3 classes": (standard, 3, setting.size),
        f"{many} classes": (replace(standard, score_threshold=0.01), many, setting.size),
        "no objects": (replace(standard, score_threshold=1), setting.classes, setting.size),
        "1000 objects": (replace(standard, max_detections=1000), setting.classes, setting.size),
    }
    for what, (config, classes, size) in cases.items():
        model = FasterRCNN(Description.numbered(config, classes)).eval().to(setting.device)
        images = torch.tensor(setting.pixels(config.resize.padded(size))[None], device=setting.device)
        liven(model, partial(model, images, images.new_tensor([size], dtype=torch.int32)))
        yield {"what": what, **_ours(setting, model, "fp16", size=size)}
