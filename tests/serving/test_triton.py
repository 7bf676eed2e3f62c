"""The stand-in speaks Triton's gRPC protocol, holds requests to the config, and runs the real ONNX file.

It shows nothing about the real server.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from PIL import Image

from deploy_rcnn import Detector, workflows
from deploy_rcnn.engine.plan import compile_graph
from deploy_rcnn.runtime.onnx_file import describe, description_of
from tests.support.models import changed_onnx
from tests.support.pictures import picture

grpc = pytest.importorskip("grpc")
triton = pytest.importorskip("tritonclient.grpc")
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype  # noqa: E402

NAMES = ('"a" } #', "b\nc", "é")


def config_in(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), triton.model_config_pb2.ModelConfig())


def type_name(tensor):
    return triton.model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_")


@contextmanager
def serving(repository):
    class StandIn(triton.service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelInfer(self, request, context):
            config, feeds = config_in(repository / request.model_name), {}
            for sent, wanted, content in zip(request.inputs, config.input, request.raw_input_contents, strict=True):
                assert (sent.name, sent.datatype) == (wanted.name, type_name(wanted))
                assert all(limit in (-1, size) for size, limit in zip(sent.shape[1:], wanted.dims, strict=True))
                feeds[sent.name] = np.frombuffer(content, triton_to_np_dtype(sent.datatype)).reshape(sent.shape)
            session = onnxruntime.InferenceSession(
                repository / config.name / "1/model.onnx", providers=["CPUExecutionProvider"]
            )
            reply = triton.service_pb2.ModelInferResponse()
            for wanted, x in zip(config.output, session.run([x.name for x in config.output], feeds), strict=True):
                assert (list(x.shape[1:]), np_to_triton_dtype(x.dtype)) == (wanted.dims, type_name(wanted))
                reply.outputs.add(name=wanted.name, datatype=type_name(wanted), shape=x.shape)
                reply.raw_output_contents.append(x.tobytes())
            return reply

    server = grpc.server(ThreadPoolExecutor(1))
    triton.service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(StandIn(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0)


@pytest.mark.parametrize("rule", [{}, {"method": "opencv", "fixed": (160, 160)}, {"method": "torchvision"}])
def test_the_client_finds_what_the_detector_finds(trained, tmp_path, command, rule):
    def change(model):
        stored = description_of(model)
        describe(
            model,
            replace(stored, classes=NAMES, config=replace(stored.config, resize=replace(stored.config.resize, **rule))),
        )

    source, exif = changed_onnx(trained.onnx, tmp_path / "m.onnx", change), Image.Exif()
    assert command("bundle", source, "--for", "triton", "-o", tmp_path / "out").status == 0
    exif[0x0112] = 6
    picture((233, 317)).save(tmp_path / "turned.jpg", exif=exif)
    Image.fromarray(np.asarray(picture().convert("L")).astype("u2") * 257).save(tmp_path / "deep.png")
    images = [trained.images[0], tmp_path / "turned.jpg", tmp_path / "deep.png"]
    alone = "import runpy, sys; sys.modules['deploy_rcnn'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    with serving(tmp_path / "out/onnx") as url:
        output = subprocess.check_output(
            [sys.executable, "-c", alone, tmp_path / "out/client.py", "--url", url, "--threshold", "0", *images]
        )
    for result, expected in zip(json.loads(output), Detector(source, "cpu")(images), strict=True):
        assert [x["label"] for x in result["detections"]] == expected.names.tolist() != []
        np.testing.assert_allclose([x["box"] for x in result["detections"]], expected.boxes, atol=1e-3)


def test_both_configs_fit_the_schema_and_the_plan_builds_for_the_commands_shapes(trained, toolchain, tmp_path):
    bundle = workflows.bundle(trained.onnx, tmp_path, name="shapes", batch=4)
    for folder, platform in (("onnx", "onnxruntime_onnx"), ("tensorrt", "tensorrt_plan")):
        config = config_in(tmp_path / folder / "shapes")
        assert (config.name, config.platform, config.max_batch_size) == ("shapes", platform, 4)
        assert config.HasField("dynamic_batching")
        assert (
            tmp_path / folder / "shapes" / config.output[3].label_filename
        ).read_text() == "circle\nsquare\ntriangle\n"
    build = bundle.commands["build"]
    assert build in (tmp_path / "README.md").read_text()
    assert (tmp_path / re.search(r"--saveEngine=(\S+)", build)[1]).parent.is_dir()
    ends = [
        dict(x.split(":") for x in re.search(rf"--{end}Shapes=(\S+)", build)[1].split(",")) for end in ("min", "max")
    ]
    profile = {name: tuple(tuple(map(int, end[name].split("x"))) for end in ends) for name in ends[0]}
    assert profile["images"] == ((1, 32, 32, 3), (4, 224, 224, 3))
    assert compile_graph(
        onnx.load(tmp_path / re.search(r"--onnx=(\S+)", build)[1]), "plugin-free", toolchain, [profile]
    )
