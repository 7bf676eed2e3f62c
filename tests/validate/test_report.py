import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from deploy_rcnn import workflows
from deploy_rcnn.runtime.onnx_file import describe, description_of
from tests.support.models import change_weight, changed_onnx

NAME = '<img src=x onerror="document.title=1">&é三'
INSPECT = """<script>addEventListener("load", async () => {
  const all = query => [...document.querySelectorAll(query)];
  const sizes = await Promise.all(all("svg image").map(async each => {
    const image = new Image(); image.src = each.href.baseVal; await image.decode(); return image.naturalWidth; }));
  document.body.dataset.found = JSON.stringify({
    title: document.title, text: document.body.innerText, sizes, injected: all("img").length,
    tips: all("rect title").map(each => each.textContent), fetched: performance.getEntriesByType("resource").length,
    boxes: ["reference", "candidate"].map(
      side => all(`.${side} rect`).filter(x => x.getBoundingClientRect().width > 5).length),
    bars: all("#stages .pass, #stages .fail").map(each => [each.className, each.getBoundingClientRect().width]),
    overflows: document.documentElement.scrollWidth > innerWidth});
})</script>"""


def in_a_browser(page, folder):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    (folder / "inspected.html").write_bytes(page.read_bytes() + INSPECT.encode())
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    quiet += [
        "--disable-component-update",
        f"--user-data-dir={folder / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    words = [
        browser,
        "--headless",
        *quiet,
        "--virtual-time-budget=5000",
        "--dump-dom",
        (folder / "inspected.html").as_uri(),
    ]
    dom = subprocess.run(words, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search('data-found="([^"]*)"', dom)[1]))


def test_the_page_shows_the_fault_and_names_stay_text(trained, tmp_path, command):
    def rename(model):
        describe(model, replace(description_of(model), classes=(NAME, "square", "triangle")))

    reference = changed_onnx(trained.onnx, tmp_path / "m.onnx", rename)
    faulty = changed_onnx(
        reference, tmp_path / f"{NAME}.onnx", lambda x: change_weight(x, "head.deltas.bias", lambda b: b + 1)
    )
    data = shutil.copytree(trained.data / "val", tmp_path / NAME)
    assert command("parity", reference, faulty, "--data", data, "--report", tmp_path / "r.html").status == 1

    found = in_a_browser(tmp_path / "r.html", tmp_path)
    assert (found["title"], found["injected"], found["fetched"], found["overflows"]) == ("Parity: fail", 0, 0, False)
    assert (found["sizes"], min(found["boxes"]) > 12) == ([171] * 6, True)
    assert [kind for kind, _ in found["bars"]] == ["pass"] * 4 + ["fail"]
    assert max(found["bars"], key=lambda bar: bar[1])[0] == "fail"
    assert any(NAME in tip for tip in found["tips"])
    scores = [f"{workflows.evaluate(path, data).metrics.ap:.4f}" for path in (reference, faulty)]
    for text in (f"{NAME}.onnx", "box_head.deltas", "onnxruntime", "cores of", *scores):
        assert text in found["text"]


@pytest.mark.slow
def test_the_page_does_not_grow_with_the_images(trained, tmp_path):
    for name, images in (("few", trained.images[:6]), ("many", trained.images * 10)):
        workflows.parity(trained.onnx, trained.onnx, data=images, report=tmp_path / f"{name}.html")
    assert (tmp_path / "many.html").stat().st_size < 1.5 * (tmp_path / "few.html").stat().st_size < 150_000
