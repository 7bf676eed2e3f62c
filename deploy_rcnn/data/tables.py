"""The rows of a CSV file of annotations."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from deploy_rcnn.errors import UserError
from deploy_rcnn.text_files import read_text

_HEAD = 4096  # bytes, in which a table's first row is looked for


def head_of(file: Path) -> str:
    """Enough to tell what a file is, whatever its encoding. Most CSV files beside images hold something else."""
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(_HEAD).replace(b"\0", b"").decode("ascii", "ignore")
    return ""


def read_table(file: Path, is_first: Callable[[list[str]], bool]) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers, from the one that `is_first` knows. Else there are none."""
    head = head_of(file)
    for delimiter in ",;\t":  # spreadsheets save all three
        if any(is_first(row) for _, row in _rows(head, delimiter, file)):
            rows = list(_rows(read_text(file), delimiter, file))
            return next((rows[start:] for start, (_, row) in enumerate(rows) if is_first(row)), [])
    return []


def column_names(row: list[str]) -> list[str]:
    return [cell.lstrip("#").lower() for cell in row]


def _rows(text: str, delimiter: str, file: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}, is not readable CSV: {error}. Mend or remove it.") from error
