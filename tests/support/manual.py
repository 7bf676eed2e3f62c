"""The commands and the Python examples on the manual's pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# So that training and timing take seconds, and a small model passes its gates on a few images.
QUICKER = {"--minutes": "0.05", "--epochs": "1", "--model": "tiny", "--max-ap-drop": "10"}


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def commands_in(page):
    lines = (line for block in blocks_in(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("deploy-rcnn ")]


def run_page(page, command, changed=lambda words: words, **names):
    """Its commands in order, and then its Python, which may use `names`."""
    for words in commands_in(page):
        quick = [QUICKER.get(before, word) for before, word in zip(["", *words], words, strict=False)]
        result = command(*changed(quick))
        # After seconds of training a model may find nothing, which makes its parity inconclusive.
        assert result.status in ((0, 3) if words[0] == "train" else (0,)), (words, result.out, result.err)
    for block in blocks_in(page, "python"):
        exec(block, scope := dict(names))
        for test in [value for name, value in scope.items() if name.startswith("test_")]:
            test()
