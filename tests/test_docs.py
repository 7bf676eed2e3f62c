"""The commands in the manual."""

import shlex
from pathlib import Path

from typer.main import get_command

from deploy_rcnn.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands_in(page):
    lines = (line for line in page.read_text().splitlines() if line.startswith("deploy-rcnn "))
    return [shlex.split(line, comments=True)[1:] for line in lines if line.split()[1] in get_command(app).commands]


def test_every_command_parses():
    commands = [words for page in PAGES for words in commands_in(page)]
    assert len(commands) > 30
    for name, *arguments in commands:
        get_command(app).commands[name].make_context(name, arguments)
