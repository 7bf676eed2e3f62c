"""Each importable architecture against its real framework, on photographs; and on to ONNX and an engine.

A standard model of torchvision and one of detectron2 run at their full depth and size. The rest differ from those in
their kind of block, head or convention, which a few blocks and a small image show as well.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from deploy_rcnn import ImportHints, workflows
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.detections import Detections
from deploy_rcnn.detector import open_backend
from deploy_rcnn.import_hints import NO_HINTS
from deploy_rcnn.importers import import_model
from deploy_rcnn.importers.from_torchvision import published_weights
from deploy_rcnn.preprocess import prepare
from tests.support import torchvision_models
from tests.support.manual import run_page
from tests.support.pictures import assert_same, found_in

pytestmark = pytest.mark.frameworks

ENVIRONMENTS = Path(__file__).parents[2] / ".frameworks"
NAMES = ("cat", "dog", "hen", "pig")
SHALLOW = (1, 1, 1, 2)  # blocks in each stage: the last has one with no convolution on its shortcut too
SMALL = {"INPUT.MIN_SIZE_TEST": 330, "INPUT.MAX_SIZE_TEST": 500, "MODEL.RPN.POST_NMS_TOPK_TEST": 200}
FEWER = {"model.test_cfg.rpn.max_per_img": 200}
RESIZE = "test_dataloader.dataset.pipeline.1"
D2 = "COCO-Detection/faster_rcnn_{}.yaml".format
MM3, MM2 = "faster_rcnn/faster-rcnn_{}_1x_coco.py".format, "faster_rcnn/faster_rcnn_{}_1x_coco.py".format
CASES = {
    "detectron2 FPN": ("detectron2", D2("R_50_FPN_1x"), {}),
    "detectron2 C4": ("detectron2", D2("R_50_C4_1x"), {**SMALL, "MODEL.RPN.POST_NMS_TOPK_TEST": 50}),
    "detectron2 DC5": ("detectron2", D2("R_50_DC5_1x"), {**SMALL, "MODEL.ROI_BOX_HEAD.FC_DIM": 64}),
    "detectron2 ResNeXt": ("detectron2", D2("X_101_32x8d_FPN_3x"), {**SMALL, "MODEL.RESNETS.DEPTH": 50}),
    "detectron2 with no resizing": ("detectron2", D2("R_50_FPN_1x"), {**SMALL, "INPUT.MIN_SIZE_TEST": 0}),
    "detectron2 Mask R-CNN with options": (
        "detectron2",
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
        {
            **SMALL,
            "MODEL.RESNETS.DEPTH": 18,
            "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
            "MODEL.ANCHOR_GENERATOR.SIZES": [[24, 40], [48, 80], [96, 160], [192, 320], [384, 640]],
            "MODEL.FPN.NORM": "BN",
            "MODEL.RPN.CONV_DIMS": [-1, -1],
            "MODEL.ROI_BOX_HEAD.NUM_CONV": 2,
            "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
            "MODEL.ROI_BOX_HEAD.NORM": "BN",
            "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
            "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIPool",
            "INPUT.FORMAT": "RGB",
            "TEST.DETECTIONS_PER_IMAGE": 80,  # the 100th and the 101st tie, so rounding would choose between them
        },
    ),
    "MMDetection 3 pytorch": ("mmdetection3", MM3("r50_fpn"), {}),
    "MMDetection 3 caffe": ("mmdetection3", MM3("r50-caffe_fpn"), FEWER),
    "MMDetection 3 ResNeXt": ("mmdetection3", MM3("x101-32x4d_fpn"), {**FEWER, "model.backbone.depth": 50}),
    "MMDetection 3 with no resizing": (
        "mmdetection3",
        MM3("r50_fpn"),
        {**FEWER, "model.type": "mmdet.FasterRCNN", f"{RESIZE}.scale": None, f"{RESIZE}.scale_factor": 1.0},
    ),
    "MMDetection 2 pytorch": ("mmdetection2", MM2("r50_fpn"), {}),
    "MMDetection 2 caffe": ("mmdetection2", MM2("r50_caffe_fpn"), FEWER),
}
SIDES = ImportHints(min_size=300, max_size=500)
TORCHVISION = {
    "fasterrcnn_resnet50_fpn": NO_HINTS,
    "fasterrcnn_resnet50_fpn_v2": SIDES,
    "fasterrcnn_mobilenet_v3_large_fpn": ImportHints(variant="800"),
    "fasterrcnn_mobilenet_v3_large_320_fpn": ImportHints(variant="320"),
    "resnet34": SIDES,
    "resnet101": SIDES,
    "resnext50_32x4d": SIDES,
}
FULL_DEPTH = {"detectron2 FPN", "fasterrcnn_resnet50_fpn", "resnet101"}
# Each of these has the layers and ops of another case, which is exported and built for both.
DEPLOYED_AS = {
    "detectron2 with no resizing": "detectron2 FPN",
    "MMDetection 3 with no resizing": "MMDetection 3 pytorch",
    "MMDetection 2 pytorch": "MMDetection 3 pytorch",
    "MMDetection 2 caffe": "MMDetection 3 caffe",
    "fasterrcnn_mobilenet_v3_large_fpn": "fasterrcnn_mobilenet_v3_large_320_fpn",
    "resnet101": "fasterrcnn_resnet50_fpn",
}


@pytest.fixture(autouse=True)
def _remove_the_models(tmp_path):
    """Together they would fill a small disk."""
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture
def photographs(real_data):
    """One wide and one upright."""
    return [real_data / "voc100/images" / name for name in ("2007_000032.jpg", "2007_000027.jpg")]


def assert_deploys(checkpoint, hints, pixels, expected):
    onnx = workflows.export(checkpoint, checkpoint.with_suffix(".onnx"), hints=hints)
    assert_same(expected, found_in(open_backend(onnx, "cpu"), pixels))
    lowered = workflows.build(onnx, onnx.with_stem("lowered"), lower_only=True).path
    assert_same(expected, found_in(open_backend(lowered, "cpu"), pixels))
    assert workflows.build(onnx, onnx.with_suffix(".engine")).path.stat().st_size > onnx.stat().st_size / 2


def run_oracle(framework, config, overrides, blocks, out, photographs):
    python = ENVIRONMENTS / ("mmdet2" if framework == "mmdetection2" else "current") / "bin/python"
    if not python.exists():
        pytest.skip("needs the real frameworks, which `make test-frameworks` installs")
    out.mkdir(exist_ok=True)
    script = [python, Path(__file__).with_name("oracle.py"), framework, out, config]
    # With more threads, these older PyTorch builds give other results from run to run on a busy machine.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ENVIRONMENTS.parent)}
    subprocess.run([*script, json.dumps(overrides), json.dumps(blocks), *photographs], check=True, env=environment)


def write_labels(path, photographs):
    labels = {
        "images": [{"id": number, "file_name": photograph.name} for number, photograph in enumerate(photographs)],
        "categories": [{"id": number + 1, "name": name} for number, name in enumerate(NAMES)],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [0, 0, 9, 9]}],
    }
    path.write_text(json.dumps(labels))


@pytest.mark.parametrize("case", CASES)
def test_detectron2_and_mmdetection(case, photographs, toolchain, tmp_path):
    framework = CASES[case][0]
    run_oracle(*CASES[case], None if case in FULL_DEPTH else SHALLOW, tmp_path, photographs)

    hints, checkpoint = ImportHints(boxes_only="Mask" in case), tmp_path / "model.pth"
    backend = open_backend(checkpoint, "cpu", hints=hints)
    for number, path in enumerate(photographs):
        theirs, image = np.load(tmp_path / f"{number}.npz"), prepare(path, backend.description.config.resize)
        np.testing.assert_array_equal(image.pixels, theirs["pixels"])
        expected = Detections(image.to_network(theirs["boxes"]), theirs["scores"], theirs["labels"], ())
        assert_same(expected, found_in(backend, image.pixels), at_least=50)
    assert backend.description.classes == (tuple("0123") if framework == "detectron2" else NAMES)
    if framework == "detectron2":
        trained, from_the_zoo = (import_model(path, hints) for path in (checkpoint, tmp_path / "model.pkl"))
        assert from_the_zoo.description == trained.description
        torch.testing.assert_close(from_the_zoo.state_dict(), trained.state_dict(), atol=0, rtol=0)

    write_labels(tmp_path / "labels.json", photographs)
    data = {"data": tmp_path / "labels.json", "images": photographs[0].parent}
    assert workflows.parity(tmp_path / "results.json", checkpoint, hints=hints, **data).import_verified
    if case not in DEPLOYED_AS:
        assert_deploys(checkpoint, hints, image.pixels, expected)


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name, photographs, toolchain, tmp_path):
    hints, checkpoint = TORCHVISION[name], tmp_path / "model.pth"
    sides = {"min_size": 300, "max_size": 500} if hints is SIDES else {}
    both = np.hstack([Image.open(path).resize((300, 400)) for path in photographs])
    model = torchvision_models.make(name, both, None if name in FULL_DEPTH else SHALLOW, **sides)
    torch.save(model.state_dict(), checkpoint)
    backend = open_backend(checkpoint, "cpu", hints=hints)
    for path in photographs:
        pixels = prepare(path, backend.description.config.resize).pixels
        resized, _ = model.transform.resize(torchvision_models.as_input(Image.open(path)))
        np.testing.assert_allclose(pixels, 255 * resized.permute(1, 2, 0), atol=0.52)
        expected = torchvision_models.found_by(model, pixels, resize=False)
        assert_same(expected, found_in(backend, pixels), at_least=50)
    assert workflows.parity(model, checkpoint, data=photographs[:1], hints=hints).import_verified
    if name not in DEPLOYED_AS:
        assert_deploys(checkpoint, hints, pixels, expected)


def test_the_manuals_page_runs(photographs, command, tmp_path, monkeypatch):
    """On small ResNets. One of them also lies in PyTorch's cache, in place of the published weights."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    small = {**SMALL, "MODEL.RESNETS.DEPTH": 18, "MODEL.RESNETS.RES2_OUT_CHANNELS": 64, "MODEL.FPN.OUT_CHANNELS": 32}
    run_oracle("detectron2", D2("R_50_FPN_1x"), small, SHALLOW, Path("output"), photographs)
    small = {"model.backbone.depth": 18, "model.neck.in_channels": [64, 128, 256, 512], **FEWER}
    run_oracle("mmdetection3", MM3("r50_fpn"), small, SHALLOW, Path("work_dir"), photographs)
    model = torchvision_models.make_small(np.asarray(Image.open(photographs[0])))
    cached = Path("hub/checkpoints", published_weights("fasterrcnn_resnet50_fpn_v2").url.rpartition("/")[2])
    cached.parent.mkdir(parents=True)
    for path in ("torchvision.pth", cached):
        torch.save(model.state_dict(), path)
    Path("output/model.pth").rename("output/model_final.pth")
    Path("output/results.json").rename("coco_instances_results.json")
    Path("work_dir/model.pth").rename("work_dir/epoch_12.pth")
    Path("names.txt").write_text("\n".join(NAMES))
    Path("photos").mkdir()
    for path in photographs:
        shutil.copy(path, "photos")
    write_labels(Path("instances_val.json"), photographs)
    write_shapes(Path("my_data"), {"train": 2, "val": 1})
    run_page("importing", command, lambda words: [*words, "--epochs", "1"] if "train" in words else words, model=model)
