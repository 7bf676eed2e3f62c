"""Bundles on a real Triton Inference Server, with its Python backend in the place of ONNX Runtime's and TensorRT's."""

import json
import runpy
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from deploy_rcnn import Detector, workflows
from deploy_rcnn.runtime.onnx_file import describe, description_of
from tests.support.models import changed_onnx
from tests.support.pictures import picture

triton = pytest.importorskip("tritonclient.grpc")
from tests.serving.server import ENVIRONMENT, move_to_python_backend, serving  # noqa: E402

pytestmark = [
    pytest.mark.installs,
    pytest.mark.xdist_group("triton_server"),
    pytest.mark.skipif(
        not (ENVIRONMENT / "installed").exists(), reason="needs Triton Inference Server: run `make test-installs`"
    ),
]

BATCH = 4
NAMES = ('"a" } #', "b\nc", "é")
# For each model on the server: which of its bundle's repositories is served, and how its resize rule is changed.
MODELS = {
    "plain": ("onnx", {}),
    "fixed": ("onnx", {"method": "opencv", "fixed": (160, 160)}),
    "torchvision": ("onnx", {"method": "torchvision"}),
    "lowered": ("tensorrt", {}),
}


def redescribe(rule, model):
    stored = description_of(model)
    config = replace(stored.config, resize=replace(stored.config.resize, **rule))
    describe(model, replace(stored, classes=NAMES, config=config))


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    """Model NAME is from the bundle in `root`/NAME, which is made of `root`/NAME.onnx."""
    root = tmp_path_factory.mktemp("server")
    for name, (repository, rule) in MODELS.items():
        source = changed_onnx(trained.onnx, root / f"{name}.onnx", partial(redescribe, rule))
        model = workflows.bundle(source, root / name, name=name, batch=BATCH).folder / repository / name
        if repository == "tensorrt":
            shutil.copy(root / name / "for_trtexec.onnx", model / "1/model.onnx")
        move_to_python_backend(model)
    repositories = [root / name / repository for name, (repository, _) in MODELS.items()]
    with serving(repositories, root / "server.log") as url, triton.InferenceServerClient(url) as client:
        yield SimpleNamespace(url=url, client=client, root=root)


def run_client(server, name, *arguments):
    """As a user would, where deploy_rcnn cannot be imported."""
    alone = "import runpy, sys; sys.modules['deploy_rcnn'] = None; runpy.run_path('client.py', run_name='__main__')"
    command = [sys.executable, "-c", alone, "--url", server.url, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=server.root / name)


def assert_as_the_detector(server, name, images, results):
    with Detector(server.root / f"{name}.onnx", "cpu") as detector:
        for detections, expected in zip(results, detector(images), strict=True):
            assert [x["label"] for x in detections] == expected.names.tolist() != []
            np.testing.assert_allclose([x["box"] for x in detections], expected.boxes, atol=1e-3)
            np.testing.assert_allclose([x["score"] for x in detections], expected.scores, atol=1e-4)


def batches_so_far(server, name):
    """How many calls of each batch size, from 0 up, the server has counted."""
    (statistics,) = server.client.get_inference_statistics(name).model_stats
    sizes = [x.batch_size for x in statistics.batch_stats for _ in range(x.compute_infer.count)]
    return np.bincount(sizes, minlength=BATCH + 1)


def detect_at_once(server, name, images):
    """The client's results with a thread for each image, and the count of the server's calls by batch size."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(server.root / name)  # as Python does for a script
        client = runpy.run_path(server.root / name / "client.py")
    detect, model = client["detect"], client["read_model"](server.root / name / "model.json")
    barrier = Barrier(len(images))

    def infer(*request):
        barrier.wait(60)  # so that resizing does not spread the requests out
        return server.client.infer(*request, client_timeout=60)

    before = batches_so_far(server, name)
    with ThreadPoolExecutor(len(images)) as pool:
        results = list(pool.map(lambda image: detect(SimpleNamespace(infer=infer), model, image, 0), images))
    # The server counts a call only after it has answered.
    deadline = time.monotonic() + 30
    while (calls := batches_so_far(server, name) - before) @ np.arange(BATCH + 1) != len(images):
        assert time.monotonic() < deadline, calls
        time.sleep(0.05)
    return results, calls


@pytest.mark.parametrize("name", MODELS)
def test_the_client_finds_what_the_detector_finds(server, trained, tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture((233, 317)).save(tmp_path / "turned.jpg", exif=exif)
    Image.fromarray(np.asarray(picture().convert("L")).astype("u2") * 257).save(tmp_path / "deep.png")
    images = [trained.images[0], tmp_path / "turned.jpg", tmp_path / "deep.png"]
    result = run_client(server, name, "--threshold", "0", *images)
    assert result.returncode == 0, result.stderr
    assert_as_the_detector(server, name, images, [x["detections"] for x in json.loads(result.stdout)])


@pytest.mark.parametrize("name", ["plain", "lowered"])
def test_concurrent_requests_share_a_batch(server, name):
    images = [picture(seed=seed) for seed in range(4 * BATCH)]
    results, calls = detect_at_once(server, name, images)
    assert calls[BATCH] > 0
    assert_as_the_detector(server, name, images, results)


def test_concurrent_requests_of_different_sizes_each_get_their_own_answer(server):
    # The first two are padded to one size and differ in image_sizes. The third cannot share a batch with them.
    sizes = [(240, 320), (240, 340), (320, 240)]
    images = [picture(sizes[seed % 3], seed) for seed in range(6 * BATCH)]
    results, calls = detect_at_once(server, "plain", images)
    assert calls[2:].sum() > 0
    assert_as_the_detector(server, "plain", images, results)


def test_the_server_puts_no_label_on_a_row(server):
    """Its classification extension answers VALUE:ROW, and would add the label whose number is the row's."""
    inputs = [triton.InferInput("images", [1, 128, 192, 3], "UINT8"), triton.InferInput("image_sizes", [1, 2], "INT32")]
    inputs[0].set_data_from_numpy(np.asarray(picture((128, 192)))[None])
    inputs[1].set_data_from_numpy(np.array([[128, 192]], np.int32))
    classes = server.client.infer("plain", inputs).as_numpy("detection_classes")[0]
    wanted = [triton.InferRequestedOutput("detection_classes", class_count=len(classes))]
    answers = server.client.infer("plain", inputs, outputs=wanted).as_numpy("detection_classes")[0]
    assert classes.any()
    assert set(answers) == {f"{value}:{row}".encode() for row, value in enumerate(classes)}


def test_the_client_passes_on_why_the_server_refuses_a_request(server, trained):
    shutil.copytree(server.root / "plain", server.root / "wrong", ignore=shutil.ignore_patterns("onnx", "tensorrt"))
    settings = server.root / "wrong/model.json"
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"name": "fixed"}))
    result = run_client(server, "wrong", trained.images[0])
    assert result.returncode == 2
    assert "unexpected shape for input 'images'" in result.stderr
    assert "Traceback" not in result.stderr
