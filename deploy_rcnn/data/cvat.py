"""CVAT's XML, for images and for video, of a task or of a project."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from deploy_rcnn.config import Size
from deploy_rcnn.data import outlines
from deploy_rcnn.data.documents import Documents
from deploy_rcnn.data.records import Annotations, Label
from deploy_rcnn.data.splits import UNSPLIT, split_named_in
from deploy_rcnn.errors import UserError

_BOX_SHAPES = ("box", "polygon", "ellipse", "mask")
_NO_BOX_TYPES = ("tag", "points", "polyline", "cuboid", "skeleton")  # of labels


def read_cvat(documents: Documents) -> Annotations | None:
    files = {file: root for file, root in documents.xml.items() if root.tag == "annotations"}
    if not files:
        return None
    found, listed, boxless = Annotations(), [], set()
    on_disk = sorted(int(x[1]) for stem in documents.images.stems if (x := re.fullmatch(r"frame_(\d{6,9})", stem)))
    for file, root in files.items():
        types = {x.findtext("name", "").strip(): x.findtext("type") for x in root.iterfind("meta/*/labels/label")}
        listed.append(list(filter(None, types)))
        boxless |= {name for name, kind in types.items() if kind in _NO_BOX_TYPES}
        boxless |= {tag.get("label", "").strip() for tag in root.iterfind("image/tag")}
        whole = split_named_in(root.findtext("meta/*/subset", ""))
        whole = documents.split_of(file, by_own_name=True) if whole == UNSPLIT else whole
        for subset, name, size, labels in (*_images(root, file, found), *_frames(root, file, found, on_disk)):
            split = whole if split_named_in(subset) == UNSPLIT else split_named_in(subset)
            path = f"{subset}/{name}" if subset else name
            found.add(documents.images, [path], file, split, size, list(filter(None, labels)))
    found.number_classes(listed[0] if all(names == listed[0] for names in listed) else [])
    for name in boxless - {label.name for record in found.records for label in record.labels}:
        found.categories.pop(name, None)
    return found


_Entry = tuple[str, str, Size, list[Label | None]]  # an image's subset, name, stated size and labels


def _images(root: Element, file: Path, found: Annotations) -> Iterator[_Entry]:
    for image in root.iterfind("image"):
        labels = [_label(shape, shape.get("label", ""), file, found) for shape in image if shape.tag != "tag"]
        size = (_whole(image.get("height")), _whole(image.get("width")))
        yield image.get("subset", ""), image.get("name", ""), size, labels


def _frames(root: Element, file: Path, found: Annotations, on_disk: list[int]) -> Iterator[_Entry]:
    """A video's file has only tracks. Its other frames are background, but for deleted ones, which have no image."""
    frames: dict[tuple[str, int], list[Label | None]] = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in (shape for shape in track if shape.get("outside") != "1"):
            if not (frame := shape.get("frame", "")).isdecimal():
                raise UserError(f"{file}: a <{shape.tag}> of a track has the frame '{frame}', which is no number.")
            frames[track.get("subset", ""), _whole(frame)].append(_label(shape, track.get("label", ""), file, found))
    for subset, numbers in _frame_ranges(root) if root.find("image") is None else ():
        for number in on_disk[bisect_left(on_disk, numbers.start) : bisect_left(on_disk, numbers.stop)]:
            if number in numbers:
                frames.setdefault((subset, number), [])
    for (subset, number), labels in frames.items():
        yield subset, f"frame_{number:06}", (0, 0), labels


def _frame_ranges(root: Element) -> Iterator[tuple[str, range]]:
    """The subset and the frame numbers of each video. A project numbers on through the tasks of one subset."""
    offsets: Counter[str] = Counter()
    in_project = root.findall("meta/project/tasks/task")
    for task in in_project or [*root.findall("meta/task"), *root.findall("meta/job")]:
        subset = (task.findtext("subset") or "default") if in_project else ""
        start, size = _whole(task.findtext("start_frame")), _whole(task.findtext("size"))
        step = _whole(task.findtext("frame_filter", "").partition("=")[2]) or 1
        first = offsets[subset] + start
        offsets[subset] = first + step * size
        if task.findtext("mode") != "annotation":
            yield subset, range(first, offsets[subset], step)


def _whole(text: str | None) -> int:
    return int(digits) if (digits := (text or "").strip()).isdecimal() and len(digits) < 10 else 0


def _label(shape: Element, name: str, file: Path, found: Annotations) -> Label | None:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    if not name.strip() or shape.tag not in _BOX_SHAPES:
        found.skip(file, shape.tag if name.strip() else "no label")
        return None
    try:
        degrees = float(shape.get("rotation") or 0)
        if shape.tag == "box":
            box = outlines.turned(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
        elif shape.tag == "polygon":
            box = outlines.around(
                outlines.paired([float(x) for x in shape.attrib["points"].replace(";", ",").split(",")])
            )
        elif shape.tag == "ellipse":
            box = outlines.ellipse(*numbers("cx", "cy", "rx", "ry"), degrees)  # type: ignore[call-arg]
        else:
            x, y, width, height = numbers("left", "top", "width", "height")
            box = (x, y, x + width, y + height)
    except (KeyError, ValueError) as error:
        raise UserError(f"{file}: a <{shape.tag}> of {name} lacks a number, or has a bad one: {error}.") from error
    return Label(name.strip(), box)
