"""A clean install outside the checkout, on Python 3.10 and CUDA 12, with the oldest release of each dependency."""

import email
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.runtime.installation import ONNX_RUNTIME_RELEASES, TORCH_RELEASES
from tests.support import libcuda

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".frameworks/python310/bin/python"
OF_PYTORCH = {"onnxscript", "safetensors", "timm", "torch", "torchvision"}

PRELOAD_CUDA = "import onnxruntime; onnxruntime.preload_dlls(); print(open('/proc/self/maps').read())"
FIND_MISMATCHES = """
from deploy_rcnn.runtime.installation import find_installation
found = find_installation()
print(found.driver_cuda, *sorted(name for name in found.builds if not found.mismatch(name)))
"""


def run(*words, cwd, **variables):
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    return subprocess.check_output(list(map(str, words)), cwd=cwd, env=clean | variables, text=True)


@pytest.fixture(scope="module")
def project():
    return pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())


def group(project, name):
    entries = project["dependency-groups"][name]
    return [x for entry in entries for x in ([entry] if isinstance(entry, str) else group(project, *entry.values()))]


def test_the_runtime_group_is_the_dependencies_without_pytorchs(project):
    needs = [x for x in project["project"]["dependencies"] if Requirement(x).name not in OF_PYTORCH]
    runtime = [x.replace("[cuda,cudnn]>=1.23,!=1.27.*", ">=1.23") for x in group(project, "runtime")]
    assert sorted(runtime) == sorted(needs)


@pytest.mark.parametrize("major", [12, 13])
def test_doctors_pip_lines_have_the_bounds_of_the_extras(project, major):
    extra = [x.partition(";")[0] for x in project["project"]["optional-dependencies"][f"cu{major}"]]
    assert extra == [ONNX_RUNTIME_RELEASES[major], TORCH_RELEASES[major]]


def test_the_manual_names_every_extra_and_runtime_group(project):
    names = [*project["project"]["optional-dependencies"], *(x for x in project["dependency-groups"] if "runtime" in x)]
    page = (ROOT / "docs/installing.md").read_text()
    assert set(re.findall(r'(?:"\.\[|--group )([\w-]+)', page)) == set(names)


class Environment:
    def __init__(self, folder):
        self.folder = folder
        run(PYTHON, "-m", "venv", "--without-pip", "env", cwd=folder)

    def pip(self, *words):
        return run(PYTHON, "-m", "pip", "--python", "env", "--quiet", "--no-cache-dir", *words, cwd=self.folder)

    def install(self, pins, *words):
        (self.folder / "pins.txt").write_text("\n".join(pins))
        return self.pip("install", "--no-compile", "--constraint", "pins.txt", *words)

    def python(self, *words, **variables):
        return run(self.folder / "env/bin/python", *words, cwd=self.folder, **variables)

    def command(self, *words):
        return run(self.folder / "env/bin/deploy-rcnn", *words, cwd=self.folder)


@pytest.mark.installs
@pytest.mark.skipif(not PYTHON.exists(), reason="`make test-installs` sets it up")
def test_the_runtime_works_from_the_wheel_and_then_training_from_the_last_commit(project, trained, tmp_path):
    """One environment serves both, since unpacking CUDA's libraries takes most of the time."""
    environment = Environment(tmp_path)
    driver = libcuda.compile_driver(tmp_path, "12.6")
    wheel = built_wheel(tmp_path)
    bounds = [re.match(r"([\w-]+)>=([\d.]+)", x).groups() for x in project["project"]["dependencies"]]
    oldest = [f"{name}=={release}.*" for name, release in bounds]
    beside_pytorch = [pin for pin in oldest if not pin.startswith("cuda-bindings")]  # PyTorch pins that
    # The runtime takes the CUDA libraries that PyTorch will ask for, so that none is unpacked twice.
    report = environment.install(beside_pytorch, "--dry-run", "--report", "-", f"{wheel}[tensorrt-rtx-cu12]")
    resolved = [item["metadata"] for item in json.loads(report)["install"]]
    libraries = [f"{x['name']}=={x['version']}" for x in resolved if x["name"].startswith("nvidia")]

    environment.install(oldest + libraries, "--group", f"{ROOT}/pyproject.toml:runtime-cu12", "tensorrt-rtx-cu12")
    environment.install([], "--no-deps", wheel)
    check_the_runtime(environment, trained, driver)

    environment.pip("uninstall", "--yes", "deploy-rcnn")
    environment.install(beside_pytorch, f"deploy-rcnn[tensorrt-rtx-cu12] @ git+{ROOT.as_uri()}")
    fitting = environment.python("-c", FIND_MISMATCHES, **driver)
    assert fitting.split() == ["12.6", "cuda.bindings", "onnxruntime", "tensorrt_rtx", "torch"]
    environment.pip("uninstall", "--yes", "tensorrt-rtx-cu12")  # or `train` would build a second engine
    check_training(environment, trained)


def built_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=folder)
    wheel = next(folder.glob("*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = email.message_from_bytes(archive.read(next(x for x in names if x.endswith("/METADATA"))))
    assert {"rcnn_plugins/nms_kernels.py", "rcnn_plugins/py.typed", "deploy_rcnn/py.typed"} <= names
    assert "deploy_rcnn/validate/report.html" in names
    # An extra that named this project would send pip to look for it in a package index.
    assert "deploy-rcnn" not in [Requirement(x).name for x in metadata.get_all("Requires-Dist")]
    return wheel


def check_the_runtime(environment, trained, driver):
    command = environment.command
    parts = {part["name"]: part for part in json.loads(command("doctor", "--json"))}
    assert (parts["torch"]["found"], parts["Python"]["found"][:5]) == (None, "3.10.")
    assert [parts[name]["cuda"][:2] for name in ("onnxruntime", "tensorrt_rtx", "cuda.bindings")] == ["12"] * 3
    check_onnx_runtime_finds_cuda(environment)
    libcuda.assert_fed(environment.python(libcuda.SCRIPT, **driver), "12.6")

    data = ["--data", trained.data / "val"]
    for precision in ("fp16", "int8"):
        command("export", trained.onnx, "-o", f"{precision}.onnx", "--precision", precision, *data, "--max-ap-drop", 5)
    command("build", "int8.onnx", "-o", "m.engine", "--size", "128x192", "--for-gpu", 8.9)
    command("parity", trained.onnx, "fp16.onnx", "int8.onnx", *data, "--report", "r.html")
    command("predict", "int8.onnx", trained.images[0], "--draw", "drawn")
    assert json.loads(command("eval", "int8.onnx", trained.data, "--json"))["ap50"] > 0.9


def check_onnx_runtime_finds_cuda(environment):
    """Each CUDA library that its provider links to loads from the environment, whatever the machine has."""
    provider = next(environment.folder.glob("env/lib/*/site-packages/onnxruntime/capi/*providers_cuda.so"))
    linked = set(re.findall(r"^\s*(libcu\S+)", run("ldd", provider, cwd=environment.folder), re.MULTILINE))
    loaded = re.findall(rf"{re.escape(str(environment.folder))}\S*/(libcu\S+)", environment.python("-c", PRELOAD_CUDA))
    assert "libcudnn.so.9" in linked
    assert linked - {"libcuda.so.1"} <= set(loaded)  # that one is the driver's


def check_training(environment, trained):
    """A few steps from the demo's weights go through all that the demo does, and leave detections to compare."""
    write_shapes(environment.folder / "data", {"train": 16, "val": 8})
    printed = environment.command("train", "data", "--init", trained.checkpoint, "--epochs", 1, "--out", "run")
    assert "pass: run/model.onnx" in printed
