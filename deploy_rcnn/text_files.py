"""Reading text files, within limits."""

from pathlib import Path
from typing import Any

from deploy_rcnn.errors import UserError, require_file

MAX_JSON_BYTES = 2 * 10**9
MAX_XML_BYTES = 5 * 10**8
MAX_TEXT_BYTES = 2 * 10**8
MAX_CONFIG_BYTES = 2 * 10**6  # YAML, and MMDetection's Python
MAX_CONFIG_VALUES = 10**6  # with every reference written out


def read_limited(path: Path, limit: int) -> bytes:
    require_file(path)
    if (size := path.stat().st_size) > limit:
        raise UserError(f"{path} has {size / 1e6:.0f} MB, and the limit for such a file is {limit / 1e6:.0f} MB.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, stripped."""
    try:
        text = read_limited(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"Cannot read {path} as UTF-8 text: {error}") from error
    return list(filter(None, map(str.strip, text.splitlines())))


def read_yaml(path: Path, loader: Any = None) -> Any:
    """By default every value is text, so that a class called `no` or `010` keeps its name."""
    import yaml

    try:
        tree = yaml.load(read_limited(path, MAX_CONFIG_BYTES), loader or yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not readable YAML: {' '.join(str(error).split())}") from error
    require_few_values(tree, path)
    return tree


def require_few_values(tree: Any, source: object) -> None:
    """A short config can refer to its own parts so often that nothing could go through it."""
    waiting, count = [tree], 0
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict | list | tuple):
            waiting += part.values() if isinstance(part, dict) else part
            count += len(part)
        if count > MAX_CONFIG_VALUES:
            raise UserError(f"The config in {source} has more than the limit of {MAX_CONFIG_VALUES:,} values.")
