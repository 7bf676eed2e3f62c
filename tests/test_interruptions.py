"""Each writing command in a process whose files cannot grow, and bad input under caps on memory and time."""

import json
import shutil
import signal
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

from deploy_rcnn.train.folder import LOCK
from deploy_rcnn.video import video_writer
from tests.support.pictures import picture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")

CAPPED = """
import resource, signal, sys
kind, limit, fatal = sys.argv[1:4]
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal == "True" else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(getattr(resource, kind), (int(limit),) * 2)
from deploy_rcnn.cli import main
main(sys.argv[4:])
"""


def capped(folder, kind, limit, words, fatal=False, seconds=300):
    command = [sys.executable, "-B", "-c", CAPPED, kind, str(limit), str(fatal), *words.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=seconds)


def named_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if ".partial" not in path.name and path.name != LOCK}


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize(
    "words",
    [
        "export m.onnx -o old.onnx --precision fp16",
        "export m.safetensors -o old.onnx",
        "build m.onnx -o old.onnx --lower-only",
        "build m.onnx -o old.engine --size 128x192",
        "train data --out new --model tiny --epochs 1",
        "demo --out new",
        "predict m.onnx data -o old.csv --coco old.json",
        "predict m.onnx data -o old.json",
        "predict m.onnx data --draw old",
        "predict m.onnx v.mp4 --draw old",
        "eval m.onnx data --coco old.json",
        "parity m.onnx m.onnx --data data --report old.html",
        "parity m.onnx --data data --save old.npz",
        "data data --sheet old.jpg",
        "bundle m.onnx -o new",
    ],
)
def test_a_full_disk_or_a_kill_in_mid_write_leaves_every_name_as_it_was(trained, tmp_path, words, killed, request):
    if ".engine" in words:
        request.getfixturevalue("toolchain")
    shutil.copy(trained.onnx, tmp_path / "m.onnx")
    shutil.copy(trained.checkpoint, tmp_path / "m.safetensors")
    shutil.copytree(trained.data / "val", tmp_path / "data")
    with video_writer(tmp_path / "v.mp4", 10, (240, 320)) as add:
        add(np.asarray(picture()))
    (tmp_path / "old").mkdir()
    suffixes = ("onnx", "engine", "engine.json", "json", "csv", "html", "npz", "jpg")
    for name in ("old/v.mp4", "old/val_0000.jpg", *(f"old.{suffix}" for suffix in suffixes)):
        (tmp_path / name).write_text('["earlier work"]')
    before = named_files(tmp_path)
    words += " --force" * (" old" in words)
    result = capped(tmp_path, "RLIMIT_FSIZE", 300 if "train" in words else 2000, words, killed)
    assert result.returncode == (-signal.SIGXFSZ if killed else 2), result.stderr
    assert killed or "Cannot write" in result.stderr
    assert named_files(tmp_path) == before
    assert bool(list(tmp_path.rglob("*.partial*"))) == killed


def png_of_size(side):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99))) + chunk(b"IEND", b"")


@pytest.mark.parametrize(("name", "message"), [("a.png", "exceeds limit"), ("a.json", "2000 MB"), ("a.xml", "500 MB")])
def test_input_past_a_limit_is_refused_quickly_and_in_little_memory(tmp_path, name, message):
    if name == "a.png":
        (tmp_path / name).write_bytes(png_of_size(50_000))
        (tmp_path / "a.txt").write_text("0 .5 .5 .1 .1")
        (tmp_path / "classes.txt").write_text("cat")
    else:
        with (tmp_path / name).open("wb") as file:
            file.truncate(3 * 10**9)
    result = capped(tmp_path, "RLIMIT_DATA", 10**9, "data .", seconds=30)
    assert (result.returncode, message in result.stderr, result.stderr.count("\n")) == (2, True, 1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "[" * 10**6, "not readable JSON"),
        ("a.yaml", "[" * 10**6, "not readable YAML"),
        ("a.yaml", "names: &a [*a]", "not readable YAML"),
        ("a.yaml", "x0: &x0 [0, 0]" + "".join(f"\nx{n + 1}: &x{n + 1} [*x{n}, *x{n}]" for n in range(60)), "values"),
        ("a.xml", "<a>" * 10**6 + "</a>" * 10**6, "Found no"),
    ],
    ids=["deep JSON", "deep YAML", "YAML in a circle", "YAML that doubles", "deep XML"],
)
def test_nesting_past_the_limit_is_refused_quickly_and_in_little_memory(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    result = capped(tmp_path, "RLIMIT_DATA", 10**9, "data .", seconds=30)
    assert (result.returncode, message in result.stderr, result.stderr.count("\n")) == (2, True, 1)


def test_a_name_in_an_annotation_decides_no_place_to_write(trained, tmp_path, command):
    data = shutil.copytree(trained.data / "val", tmp_path / "deep/data")
    document = json.loads((data / "annotations.json").read_text())
    for image in document["images"]:
        image["file_name"] = f"../../{image['file_name']}"
    document["categories"][0]["name"] = "../../escaped"
    (data / "annotations.json").write_text(json.dumps(document))
    before, out = named_files(tmp_path), tmp_path / "deep/out"
    assert command("data", data, "--sheet", out / "sheet.jpg").status == 0
    assert command("eval", trained.onnx, data, "--coco", out / "r.json").status == 0
    assert set(named_files(tmp_path)) - set(before) == {out / "sheet.jpg", out / "r.json"}
