"""A small drawn data set, for the demo and the tests."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from deploy_rcnn.config import Size
from deploy_rcnn.drawing import image_bytes
from deploy_rcnn.files import write_files

SHAPES = ("circle", "square", "triangle")


def draw_shapes(rng: np.random.Generator, size: Size) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    """One to five bright shapes on a mottled ground, and the class and box of each."""
    height, width = size
    ground = Image.fromarray(rng.integers(0, 110, (6, 6, 3), np.uint8))
    image = ground.resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    drawn: list[tuple[int, list[int]]] = []
    for _ in range(rng.integers(2, 8)):
        side = int(rng.uniform(0.15, 0.42) * min(size))
        x, y = int(rng.integers(width - side)), int(rng.integers(height - side))
        if len(drawn) == 5 or any(
            x < x2 and x1 < x + side and y < y2 and y1 < y + side for _, (x1, y1, x2, y2) in drawn
        ):
            continue
        label = int(rng.integers(len(SHAPES)))
        colour = tuple(rng.integers(110, 256, 3).tolist())
        right, bottom = x + side - 1, y + side - 1  # Pillow includes the last pixel
        if SHAPES[label] == "triangle":
            pen.polygon([(x, bottom), (right, bottom), (x + side // 2, y)], colour)
        else:
            (pen.ellipse if SHAPES[label] == "circle" else pen.rectangle)((x, y, right, bottom), colour)
        drawn.append((label, [x, y, x + side, y + side]))
    return image, drawn


def drawn_pictures(count: int) -> list[Image.Image]:
    """For checks where the user has given no images."""
    rng = np.random.default_rng(0)
    return [draw_shapes(rng, (480, 640))[0] for _ in range(count)]


def write_shapes(folder: Path, counts: dict[str, int], size: Size = (240, 320), seed: int = 0) -> None:
    """Write a COCO data set, with `counts[split]` images in each split."""
    rng = np.random.default_rng(seed)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(SHAPES)]
    for split, count in counts.items():
        files = {}
        images = []
        annotations = []
        for number in range(count):
            image, drawn = draw_shapes(rng, size)
            path = folder / split / f"{split}_{number:04}.jpg"
            files[path] = image_bytes(image, path)
            images.append({"id": number, "file_name": path.name, "height": size[0], "width": size[1]})
            annotations += [
                {"image_id": number, "category_id": label + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                for label, (x1, y1, x2, y2) in drawn
            ]
        numbered = [{"id": number, **annotation} for number, annotation in enumerate(annotations, start=1)]
        document = {"images": images, "annotations": numbered, "categories": categories}
        write_files({**files, folder / split / "annotations.json": json.dumps(document).encode()})
