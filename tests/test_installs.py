"""Clean installs outside the checkout, on Python 3.10, with the oldest release of each dependency."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".frameworks/python310/bin/python"
pytestmark = [pytest.mark.installs, pytest.mark.skipif(not PYTHON.exists(), reason="`make test-installs` sets it up")]


def run(*words, cwd):
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    return subprocess.run(
        list(map(str, words)), cwd=cwd, env=clean, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def oldest(requirements):
    return [re.sub(r">=([\d.]+)", r"==\1.*", requirement, count=1) for requirement in requirements]


@pytest.fixture(scope="module")
def project():
    return pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def environment(folder, *installs):
    run(PYTHON, "-m", "venv", folder / "env", cwd=folder)
    for words in installs:
        run(folder / "env/bin/pip", "install", "--quiet", "--no-compile", *words, cwd=folder)
    return folder / "env/bin"


def test_the_wheel_holds_the_plugins_the_type_marks_and_the_page(wheel):
    wanted = {"rcnn_plugins/nms_kernels.py", "rcnn_plugins/py.typed", "deploy_rcnn/py.typed"}
    assert wanted | {"deploy_rcnn/validate/report.html"} <= set(zipfile.ZipFile(wheel).namelist())


def test_the_runtime_group_is_the_dependencies_without_pytorchs(project):
    of_pytorch = ("onnxscript", "safetensors", "timm", "torch")
    needs = [x for x in project["project"]["dependencies"] if not x.startswith(of_pytorch)]
    assert project["dependency-groups"]["runtime"] == needs


def test_the_runtime_alone_quantises_builds_runs_and_compares_with_no_pytorch(project, wheel, trained, tmp_path):
    runtime = [
        *oldest(project["dependency-groups"]["runtime"]),
        *project["project"]["optional-dependencies"]["tensorrt-rtx"],
    ]
    program = environment(tmp_path, runtime, ["--no-deps", wheel]) / "deploy-rcnn"
    parts = {part["name"]: part["found"] for part in json.loads(run(program, "doctor", "--json", cwd=tmp_path))}
    assert (parts["torch"], parts["Python"][:5]) == (None, "3.10.")
    data = ["--data", trained.data / "val"]
    for precision in ("fp16", "int8"):
        options = ["--precision", precision, *data, "--max-ap-drop", 5]
        run(program, "export", trained.onnx, "-o", f"{precision}.onnx", *options, cwd=tmp_path)
    run(program, "build", "int8.onnx", "-o", "m.engine", "--size", "128x192", cwd=tmp_path)
    run(program, "parity", trained.onnx, "fp16.onnx", "int8.onnx", *data, "--report", "r.html", cwd=tmp_path)
    run(program, "predict", "int8.onnx", trained.images[0], "--draw", "drawn", cwd=tmp_path)
    assert json.loads(run(program, "eval", "int8.onnx", trained.data, "--json", cwd=tmp_path))["ap50"] > 0.9


def test_an_install_from_git_runs_the_demo(project, tmp_path):
    """It installs the last commit."""
    needs = [x for x in project["project"]["dependencies"] if not x.startswith("cuda-bindings")]  # PyTorch pins that
    program = environment(tmp_path, [f"git+{ROOT.as_uri()}", *oldest(needs)]) / "deploy-rcnn"
    assert "pass: demo/run/model.onnx" in run(program, "demo", cwd=tmp_path)
    assert len(list((tmp_path / "demo/detections").iterdir())) == 48
