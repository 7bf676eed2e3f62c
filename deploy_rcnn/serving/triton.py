"""The files of the bundle."""

import shlex
from importlib import resources
from pathlib import Path

import msgspec
import onnx

from deploy_rcnn import contract
from deploy_rcnn.description import Description
from deploy_rcnn.engine.lowering import PLUGIN_FREE, lower
from deploy_rcnn.precision.reduction import Reduction
from deploy_rcnn.runtime.engine_file import Shape

QUEUE_MICROSECONDS = 2000  # that a request may wait for others to share its batch
OLD_TRTEXEC_FOLDER = "/usr/src/tensorrt/bin"  # where it is before TensorRT 10.15, and not on the PATH
PREPROCESSING = ("preprocess.py", "decoding.py", "value_range.py", "config.py", "errors.py")  # shipped as they are

# ONNX Runtime's CUDA provider rounds the inputs of FP32 convolutions and matrix products to TF32 unless it is told.
NO_TF32 = """optimization { execution_accelerators { gpu_execution_accelerator {
  name: "cuda"
  parameters { key: "use_tf32" value: "0" }
} } }"""

README = """# {name}, for Triton Inference Server

Run these in this folder, with `TRITON_IMAGE` set to the server's container image, of release 24.06 or later.
Serve the ONNX file as it is:

```sh
{serve_onnx}
python client.py photo.jpg
```

If the image has TensorRT 10.3 or later, build the plan inside it, on the GPU that is to serve it, and serve that:

```sh
{build}
{serve_plan}
```

Requests of one input size are batched, up to {batch}. `client.py` prepares images as `model.json` says, with the
code in `preprocessing/`, which is deploy-rcnn's own.
`detection_classes` counts from 0 into `classes` there, or into the lines of `labels.txt`. Look the names up in the
client: the server's classification extension labels positions in a tensor, and not their values.
"""


def plan_shapes(description: Description, batch: int) -> tuple[Shape, Shape, Shape]:
    """The least, the usual and the most: batch, height and width."""
    resize = description.config.resize
    if resize.fixed:
        return (1, *resize.fixed), (batch, *resize.fixed), (batch, *resize.fixed)
    wide = min(resize.covering_sizes)
    return (1, 32, 32), (batch, *(description.usual_size or wide)), (batch, wide[1], wide[1])


def config(name: str, platform: str, description: Description, batch: int) -> str:
    height, width = description.config.resize.fixed or (-1, -1)
    rows = description.config.max_detections
    tensors = [
        ("input", contract.IMAGES, "UINT8", [height, width, 3]),
        ("input", contract.IMAGE_SIZES, "INT32", [2]),
        ("output", contract.COUNT, "INT32", [1]),
        ("output", contract.BOXES, "FP32", [rows, 4]),
        ("output", contract.SCORES, "FP32", [rows]),
        ("output", contract.CLASSES, "INT32", [rows]),
    ]
    lines = [f'name: "{name}"', f'platform: "{platform}"', f"max_batch_size: {batch}"]
    # No output has a label_filename: the server would name each detection by its row, and not by its class.
    for side, tensor, kind, dims in tensors:
        lines.append(f'{side} {{ name: "{tensor}" data_type: TYPE_{kind} dims: {dims} }}')
    lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {QUEUE_MICROSECONDS} }}")
    if description.precision == "int8" and platform.startswith("onnx"):
        lines.append("instance_group { kind: KIND_CPU }  # ONNX Runtime has integer operators only for CPUs")
    elif platform.startswith("onnx"):
        lines.append(NO_TF32)
    return "\n".join(lines) + "\n"


def commands(name: str, description: Description, batch: int) -> dict[str, str]:
    def docker(*words: str, ports: str = "") -> str:
        return f'docker run --rm --gpus all {ports}-v "$PWD":/bundle -w /bundle "$TRITON_IMAGE" {shlex.join(words)}'

    shapes = [
        f"--{which}Shapes={contract.IMAGES}:{rows}x{height}x{width}x3,{contract.IMAGE_SIZES}:{rows}x2"
        for which, (rows, height, width) in zip(("min", "opt", "max"), plan_shapes(description, batch), strict=True)
    ]
    files = "--onnx=for_trtexec.onnx", f"--saveEngine=tensorrt/{name}/1/model.plan"
    # trtexec's trial run would be on random image sizes, which shows nothing.
    trtexec = shlex.join(["trtexec", *files, "--stronglyTyped", "--noTF32", "--skipInference", *shapes])
    local = "-p 127.0.0.1:8001:8001 "
    return {
        "serve_onnx": docker("tritonserver", "--model-repository=/bundle/onnx", ports=local),
        "build": docker("sh", "-c", f'PATH="$PATH:{OLD_TRTEXEC_FOLDER}" {trtexec}'),
        "serve_plan": docker("tritonserver", "--model-repository=/bundle/tensorrt", ports=local),
    }


def files_for(model: onnx.ModelProto, description: Description, name: str, batch: int) -> dict[Path, bytes]:
    for_tensorrt = model
    if description.precision == "int8":
        for_tensorrt = Reduction(model, None, for_tensorrt=True).int8_without([])
    labels = "".join(f"{' '.join(label.splitlines())}\n" for label in description.classes)
    for_client = {"name": name, "classes": description.classes, "resize": description.config.resize}
    files = {
        Path("onnx", name, "1", "model.onnx"): model.SerializeToString(),
        Path("for_trtexec.onnx"): lower(for_tensorrt, PLUGIN_FREE).SerializeToString(),
        Path("tensorrt", name, "1", ".keep"): b"",
        Path("client.py"): (resources.files(__package__) / "client.py").read_bytes(),
        Path("model.json"): msgspec.json.format(msgspec.json.encode(for_client)),
        Path("README.md"): README.format(name=name, batch=batch, **commands(name, description, batch)).encode(),
    }
    files[Path("preprocessing", "__init__.py")] = b""
    for module in PREPROCESSING:
        files[Path("preprocessing", module)] = (resources.files("deploy_rcnn") / module).read_bytes()
    for folder, platform in (("onnx", "onnxruntime_onnx"), ("tensorrt", "tensorrt_plan")):
        files[Path(folder, name, "config.pbtxt")] = config(name, platform, description, batch).encode()
        files[Path(folder, name, "labels.txt")] = labels.encode()
    return files
