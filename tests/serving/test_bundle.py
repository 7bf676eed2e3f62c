"""What a bundle's configs say, by the server's own schema. test_server.py serves them."""

from dataclasses import replace

import onnx
import pytest
from google.protobuf import text_format

from deploy_rcnn.runtime.onnx_file import description_of
from deploy_rcnn.serving.triton import config

schema = pytest.importorskip("tritonclient.grpc").model_config_pb2

TYPES = {
    onnx.TensorProto.UINT8: schema.TYPE_UINT8,
    onnx.TensorProto.INT32: schema.TYPE_INT32,
    onnx.TensorProto.FLOAT: schema.TYPE_FP32,
}


def parsed(text):
    return text_format.Parse(text, schema.ModelConfig())


def declared(tensor):
    """As a config gives it: without the batch, which must be dynamic."""
    batch, *dims = (dim.dim_value or -1 for dim in tensor.type.tensor_type.shape.dim)
    assert batch == -1
    return tensor.name, TYPES[tensor.type.tensor_type.elem_type], dims


def test_both_configs_declare_the_tensors_of_their_graphs(trained, tmp_path, command):
    """The server's ONNX Runtime and TensorRT backends insist on it, and its Python backend cannot."""
    assert command("bundle", trained.onnx, "--for", "triton", "-o", tmp_path, "--name", "m", "--batch", 4).status == 0
    for folder, platform, file in (
        ("onnx", "onnxruntime_onnx", "onnx/m/1/model.onnx"),
        ("tensorrt", "tensorrt_plan", "for_trtexec.onnx"),
    ):
        found, graph = parsed((tmp_path / folder / "m/config.pbtxt").read_text()), onnx.load(tmp_path / file).graph
        assert (found.name, found.platform, found.max_batch_size) == ("m", platform, 4)
        assert [(x.name, x.data_type, x.dims) for x in found.input] == [declared(x) for x in graph.input]
        assert [(x.name, x.data_type, x.dims) for x in found.output] == [declared(x) for x in graph.output]
        assert not any(x.label_filename for x in found.output)
        assert (tmp_path / folder / "m/labels.txt").read_text() == "circle\nsquare\ntriangle\n"


@pytest.mark.parametrize(
    ("platform", "precision", "accelerators", "kinds"),
    [
        ("onnxruntime_onnx", "fp32", {"cuda": {"use_tf32": "0"}}, []),
        ("onnxruntime_onnx", "fp16", {"cuda": {"use_tf32": "0"}}, []),
        ("onnxruntime_onnx", "int8", {}, [schema.ModelInstanceGroup.KIND_CPU]),
        ("tensorrt_plan", "fp32", {}, []),
        ("tensorrt_plan", "int8", {}, []),
    ],
)
def test_onnx_runtime_runs_without_tf32_and_int8_on_the_cpu(trained, platform, precision, accelerators, kinds):
    description = replace(description_of(onnx.load(trained.onnx)), precision=precision)
    found = parsed(config("m", platform, description, 4))
    on_gpu = found.optimization.execution_accelerators.gpu_execution_accelerator
    assert {x.name: dict(x.parameters) for x in on_gpu} == accelerators
    assert [group.kind for group in found.instance_group] == kinds
