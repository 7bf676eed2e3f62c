"""The names of splits."""

import re

UNSPLIT = "all"
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def split_named_in(*names: str) -> str:
    """The split that the first telling name speaks of, as in `instances_val2017`."""
    words = (word for name in names for word in re.findall("[a-z]+", name.lower()))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), UNSPLIT)
