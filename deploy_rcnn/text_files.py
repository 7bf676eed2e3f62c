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


def not_utf8(path: Path, error: UnicodeError) -> UserError:
    line = error.object.count(b"\n", 0, error.start) + 1 if isinstance(error, UnicodeDecodeError) else 1
    return UserError(f"{path} is in another encoding than expected, first on line {line}. Save it as UTF-8.")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_limited(path, limit).decode("utf-8-sig")
    except UnicodeError as error:
        raise not_utf8(path, error) from error


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, stripped."""
    return list(filter(None, map(str.strip, read_text(path).splitlines())))


def read_yaml(path: Path, loader: Any = None) -> Any:
    """By default every value is text, so that a class called `no` or `010` keeps its name."""
    import yaml

    try:
        tree = yaml.load(read_limited(path, MAX_CONFIG_BYTES), loader or yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not readable YAML: {error.reason}. Save it as UTF-8.") from error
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
