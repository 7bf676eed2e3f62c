"""Giving each image one set of labels and one split."""

from collections import Counter, defaultdict
from pathlib import Path

from deploy_rcnn.data.copies import find_copies
from deploy_rcnn.data.dataset import Sample
from deploy_rcnn.data.namesakes import find_strays
from deploy_rcnn.data.records import Record
from deploy_rcnn.data.splits import SPLITS, UNSPLIT

_PRECEDENCE = (*SPLITS, UNSPLIT)


def one_record_an_image(records: list[Record], problems: list[str]) -> list[Record]:
    strays = find_strays([record.match for record in records if record.match])
    problems += [f"{reason} Its labels are left out." for reason in strays.values()]
    kept: dict[Path, Record] = {}
    for record in sorted(records, key=lambda record: _PRECEDENCE.index(record.split)):
        if (strays and record.match in strays) or (first := kept.setdefault(record.image, record)) is record:
            continue
        if record.split not in (first.split, UNSPLIT):
            problems.append(
                f"{record.image} is in the {first.split} and {record.split} splits: only {first.split} counts."
            )
        elif record.source == first.source:  # some converters list an image once for each of its boxes
            kept[record.image] = first._replace(labels=list(dict.fromkeys(first.labels + record.labels)))
        elif record.labels != first.labels:
            problems.append(f"{first.source} and {record.source} both label {record.image}: only the first counts.")
    return list(kept.values())


def placing_the_unsplit(records: list[Record], problems: list[str]) -> list[Record]:
    """Images that are in no split, beside others that are in one, are for training."""
    named = {record.split for record in records}
    if UNSPLIT not in named or len(named) == 1:
        return records
    if named == {"train", UNSPLIT}:  # with nothing held out, `train` may as well be a class or a batch
        return [record._replace(split=UNSPLIT) for record in records]
    if "train" in named:
        folders = Counter(record.image.parent for record in records if record.split == UNSPLIT)
        problems += [
            f"{n} labelled images in {folder} are in no split: used for training." for folder, n in folders.items()
        ]
    return [record._replace(split="train") if record.split == UNSPLIT else record for record in records]


def without_copies(splits: dict[str, list[Sample]], problems: list[str]) -> dict[str, list[Sample]]:
    """A file that is copied into several splits stays in the first of train, val and test."""
    kept = defaultdict(list)
    earlier: dict[Path, str] = {}
    for name, samples in splits.items():
        copies = find_copies((sample.image for sample in samples), earlier)
        for sample in samples:
            if original := copies.get(sample.image):
                problems.append(
                    f"{sample.image}, in the {name} split, is a copy of {original}: only {earlier[original]} counts."
                )
            else:
                kept[name].append(sample)
                earlier[sample.image] = name
    return dict(kept)
