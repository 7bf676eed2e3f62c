"""The names of splits, and the folders that stand for them."""

import re
from collections import defaultdict
from collections.abc import Iterable

UNSPLIT = "all"
SPLITS = ("train", "val", "test")  # an image that is in several counts only in the first
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_FILLERS = {"annotations", "data", "dataset", "image", "images", "img", "imgs", "labels", "obj", "set", "split"}

Folder = tuple[str, ...]  # the parts of its path


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def split_named_in(name: str) -> str:
    """The split that a name speaks of, as in `instances_val2017`."""
    return next((SPLIT_WORDS[word] for word in _words(name) if word in SPLIT_WORDS), UNSPLIT)


def folder_splits(folders: Iterable[Folder]) -> dict[Folder, str]:
    """The split of each folder, by its own name or that of one above it. Paths start at the data set's root.

    `train` is also a vehicle and `test_tube` a class, so a name is read together with those beside it.
    """
    children: dict[Folder, set[str]] = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    splits: dict[Folder, str] = {(): UNSPLIT}
    for parent in sorted(children, key=len):
        named = {name: split for name in children[parent] if (split := split_named_in(name)) != UNSPLIT}
        several = len(set(named.values())) > 1
        for name in children[parent]:
            plain = all(word in SPLIT_WORDS or word in _FILLERS for word in _words(name))
            if several:
                counts = plain or 2 * len(named) >= len(children[parent])
            else:
                counts = splits[parent] == UNSPLIT and (
                    len(children[parent]) == 1 or (plain and name.lower() != "valid")
                )
            splits[(*parent, name)] = named[name] if counts and name in named else splits[parent]
    return splits
