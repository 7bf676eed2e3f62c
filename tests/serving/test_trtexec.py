"""The trtexec commands of the manual and of a bundle.

A real shell runs each, up to a script that prints trtexec's arguments. TensorRT-RTX then gets those files and shapes.
"""

import json
import os
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from deploy_rcnn import workflows
from deploy_rcnn.engine.lowering import PLUGIN_FREE
from deploy_rcnn.engine.plan import compile_graph
from deploy_rcnn.runtime.engine_file import TENSORRT_RTX
from deploy_rcnn.runtime.loaded_engine import tensorrt_logger
from tests.support.manual import blocks_in, commands_in

OLD_FOLDER = "/usr/src/tensorrt/bin"
PROGRAMS = {
    "trtexec": 'printf "%s\\n" "$PATH" "$@"',
    "docker": 'while [ "$1" != "$TRITON_IMAGE" ]; do shift; done; shift; exec "$@"',
    "deploy-rcnn": "",  # a test runs these itself, in its own process
}


@pytest.fixture
def trtexec_call(tmp_path_factory):
    """The PATH and the options that a script calls trtexec with."""
    programs = tmp_path_factory.mktemp("programs")
    for name, body in PROGRAMS.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)

    def run(script, folder):
        environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "TRITON_IMAGE": "image"}
        output = subprocess.check_output(["bash", "-euc", script], cwd=folder, env=environment, text=True)
        path, *words = output.splitlines()
        return SimpleNamespace(path=path.split(":"), options=dict(word.partition("=")[::2] for word in words))

    return run


def documented(option):
    (block,) = (block for block in blocks_in("deployment", "sh") if f"trtexec {option}" in block)
    return block


def shapes_in(option):
    pairs = (item.split(":") for item in option.split(","))
    return {name: tuple(map(int, shape.split("x"))) for name, shape in pairs}


def parse(path, toolchain):
    """What TensorRT-RTX's parser makes of a file as it is: its errors, and the network's input shapes."""
    if toolchain.library != TENSORRT_RTX:
        pytest.skip("needs TensorRT-RTX's parser")
    import tensorrt_rtx as trt

    logger = tensorrt_logger(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    taken = parser.parse(Path(path).read_bytes())
    logger.take_errors()  # or they would be in the next failed build's message
    errors = " ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
    shapes = [tuple(network.get_input(index).shape) for index in range(network.num_inputs)]
    return SimpleNamespace(taken=taken, errors=errors, shapes=shapes)


def test_the_parser_refuses_the_exported_file(trained, toolchain):
    result = parse(trained.onnx, toolchain)
    assert not result.taken
    assert "NonZero" in result.errors


def test_the_parser_takes_the_file_that_the_manual_gives_trtexec(
    trained, toolchain, trtexec_call, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").symlink_to(trained.onnx)
    (lowering,) = (words for words in commands_in("deployment") if "--lower-only" in words)
    assert command(*lowering).status == 0
    call = trtexec_call(documented("--onnx"), tmp_path)
    assert OLD_FOLDER in call.path
    result = parse(call.options["--onnx"], toolchain)
    assert result.taken, result.errors
    # trtexec needs shapes for a dynamic network, and refuses them for a static one.
    assert result.shapes == [(1, 768, 1344, 3), (1, 2)]
    assert call.options.keys() == {"--onnx", "--saveEngine", "--stronglyTyped", "--noTF32"}


def test_the_manual_loads_a_default_engine_with_the_shape_of_its_profile(demo, toolchain, trtexec_call, tmp_path):
    description = demo.run.engine.path.with_suffix(".engine.json").read_text()
    (tmp_path / "model.engine.json").write_text(description)
    options = trtexec_call(documented("--loadEngine"), tmp_path).options
    sizes = json.loads(description)["input_sizes"]
    assert len(sizes) > 1
    height, width = sizes[int(options["--useProfile"])]
    assert shapes_in(options["--shapes"]) == {"images": (1, height, width, 3)}
    tensor, file = options["--loadInputs"].split(":")
    assert (tensor, struct.unpack("<2i", (tmp_path / file).read_bytes())) == ("image_sizes", (height, width))


def test_a_bundles_plan_builds_for_the_shapes_in_its_command(trained, toolchain, trtexec_call, tmp_path):
    build = workflows.bundle(trained.onnx, tmp_path, name="shapes", batch=4).commands["build"]
    assert build in (tmp_path / "README.md").read_text()
    call = trtexec_call(build, tmp_path)
    assert OLD_FOLDER in call.path
    assert call.options.keys() >= {"--stronglyTyped", "--noTF32"}
    assert call.options["--saveEngine"] == "tensorrt/shapes/1/model.plan"
    assert (tmp_path / "tensorrt/shapes/1").is_dir()
    least, usual, most = (shapes_in(call.options[f"--{which}Shapes"]) for which in ("min", "opt", "max"))
    profile = {name: (least[name], most[name]) for name in usual}
    assert profile == {"images": ((1, 32, 32, 3), (4, 224, 224, 3)), "image_sizes": ((1, 2), (4, 2))}
    assert all(a <= b <= c for name in usual for a, b, c in zip(least[name], usual[name], most[name], strict=True))
    assert compile_graph(onnx.load(tmp_path / call.options["--onnx"]), PLUGIN_FREE, toolchain, [profile])
