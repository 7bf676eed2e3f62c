"""CVAT's XML, for images and for video, of a task or of a project."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from deploy_rcnn.data import outlines
from deploy_rcnn.data.documents import Documents
from deploy_rcnn.data.records import Annotations, Label
from deploy_rcnn.data.splits import UNSPLIT, split_named_in
from deploy_rcnn.errors import UserError


def read_cvat(documents: Documents) -> Annotations | None:
    files = {file: root for file, root in documents.xml.items() if root.tag == "annotations"}
    if not files:
        return None
    found, listed = Annotations(), []
    for file, root in files.items():
        listed.append([name for x in root.iterfind("meta/*/labels/label") if (name := x.findtext("name", "").strip())])
        whole = split_named_in(root.findtext("meta/*/subset", ""))
        whole = documents.split_of(file, by_own_name=True) if whole == UNSPLIT else whole
        for image in root.iterfind("image"):
            name, subset = image.get("name", ""), image.get("subset", "")
            split = whole if split_named_in(subset) == UNSPLIT else split_named_in(subset)
            labels = [_label(shape, shape.get("label", ""), file, found) for shape in image if shape.tag != "tag"]
            size = (_side(image, "height"), _side(image, "width"))
            found.add(documents.images, [f"{subset}/{name}"], file, split, size, list(filter(None, labels)))
        frames = defaultdict(list)
        for track in root.iterfind("track"):
            for shape in (shape for shape in track if shape.get("outside") != "1"):
                frames[shape.get("frame", "")].append(_label(shape, track.get("label", ""), file, found))
        for frame, labels in frames.items():
            found.add(documents.images, [f"frame_{frame:0>6}"], file, whole, (0, 0), list(filter(None, labels)))
    found.number_classes(listed[0] if all(names == listed[0] for names in listed) else [])
    return found


def _side(image: Element, name: str) -> int:
    return int(text) if (text := image.get(name, "").strip()).isdecimal() and len(text) < 10 else 0


def _label(shape: Element, name: str, file: Path, found: Annotations) -> Label | None:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    if not name.strip() or shape.tag not in ("box", "polygon", "ellipse", "mask"):
        found.skip(file, shape.tag if name.strip() else "no label")
        return None
    try:
        degrees = float(shape.get("rotation") or 0)
        if shape.tag == "box":
            x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
            box = outlines.turned((x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2))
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
