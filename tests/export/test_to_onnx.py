import json
import subprocess
import sys
from collections import Counter

import onnx
import pytest

from deploy_rcnn import Detector
from deploy_rcnn.detector import open_backend
from tests.support.models import changed_checkpoint
from tests.support.pictures import assert_same, assert_same_outputs, network_input, picture


def signature(tensors):
    return {
        x.name: (
            onnx.TensorProto.DataType.Name(x.type.tensor_type.elem_type),
            [dim.dim_param or dim.dim_value for dim in x.type.tensor_type.shape.dim],
        )
        for x in tensors
    }


def test_the_file_keeps_the_graph_contract(trained):
    model = onnx.load(trained.onnx)
    onnx.checker.check_model(model, full_check=True)
    assert signature(model.graph.input) == {
        "images": ("UINT8", ["batch", "height", "width", 3]),
        "image_sizes": ("INT32", ["batch", 2]),
    }
    assert signature(model.graph.output) == {
        "num_detections": ("INT32", ["batch", 1]),
        "detection_boxes": ("FLOAT", ["batch", 100, 4]),
        "detection_scores": ("FLOAT", ["batch", 100]),
        "detection_classes": ("INT32", ["batch", 100]),
    }
    ours = Counter(node.op_type for node in model.graph.node if node.domain)
    assert ours == {"SelectProposals": 1, "BatchedNms": 2, "MultiLevelRoiAlign": 1}
    assert {function.name for function in model.functions} == set(ours)
    assert json.loads(model.metadata_props[0].value)["classes"] == ["circle", "square", "triangle"]
    assert b"Scatter" not in trained.onnx.read_bytes()
    assert b"faster_rcnn.py" not in trained.onnx.read_bytes()


def test_plain_onnx_runtime_runs_it_with_none_of_our_code(trained):
    script = """
import sys, numpy, onnxruntime, PIL.Image
sys.modules["deploy_rcnn"] = sys.modules["torch"] = None
pixels = numpy.array(PIL.Image.open(sys.argv[2]).resize((160, 128)))[None]
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
print(session.run(None, {"images": pixels, "image_sizes": numpy.int32([[128, 160]])})[0].item())
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, trained.onnx, trained.images[0]])) > 0


@pytest.mark.parametrize("size", [(320, 320), (320, 1344), (1344, 320), (800, 1344), (1088, 800), (96, 96)])
def test_it_agrees_with_pytorch_at_any_size(trained, size):
    inputs = network_input(size, 2)
    assert_same_outputs(*(open_backend(path, "cpu").infer(*inputs) for path in (trained.checkpoint, trained.onnx)))


def test_options_set_their_values(trained, tmp_path, command):
    (tmp_path / "names.txt").write_bytes("\ufeff[red]Kreis\r\nCarré\r\n\r\n三角\r\n".encode())
    options = ["--max-detections", 6, "--proposals", 120, "--nms-iou", 1, "--size", "160x192"]
    result = command(
        "export", trained.checkpoint, "-o", tmp_path / "m.onnx", "--classes", tmp_path / "names.txt", *options
    )
    assert result.status == 0
    model = onnx.load(tmp_path / "m.onnx")
    assert signature(model.graph.input)["images"][1] == ["batch", 160, 192, 3]
    assert signature(model.graph.value_info)["proposals"][1] == ["batch", 120, 4]

    detector = Detector(tmp_path / "m.onnx")
    found = detector(picture())
    assert (len(found), found.full, detector.classes) == (6, True, ("[red]Kreis", "Carré", "三角"))
    resize = detector._backend.description.config.resize
    settings = {"max_detections": 6, "proposals": 120, "proposals_per_level": 120, "nms_iou": 1.0, "resize": resize}
    assert_same(
        Detector(changed_checkpoint(trained.checkpoint, tmp_path / "m.safetensors", **settings))(picture()), found
    )
    shown = command("predict", tmp_path / "m.onnx", trained.images[0], "--threshold", 0)
    assert "reached the model's limit" in shown.err
