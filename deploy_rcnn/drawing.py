"""Boxes on a picture."""

import base64
import colorsys
import io
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from deploy_rcnn.detections import Detections
from deploy_rcnn.fonts import font_for
from deploy_rcnn.preprocess import ImageSource, load_image

SHEET_CELL = (480, 360)
SHEET_COLUMNS = 4


def class_colour(label: int) -> tuple[int, ...]:
    """A light colour. Steps of the golden ratio round the hue circle keep neighbouring labels far apart."""
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.55, 1))


def draw(source: ImageSource, found: Detections, scores: bool = True) -> Image.Image:
    """A copy of the image with each detection's box, class and score on it."""
    image = load_image(source, found.value_range).copy()
    pen = ImageDraw.Draw(image)
    font_size = max(11, max(image.size) // 50)
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    for box, score, label in reversed(list(rows)):  # the best goes on top
        name = " ".join(found.classes[label].split())[:60]
        colour = class_colour(label)
        if not (font := font_for(name, font_size)):  # a number says more than a row of empty squares
            name = f"class {label}"
            font = font_for("", font_size)
        text = f"{name} {score:.2f}" if scores else name
        width = pen.textlength(text, font) + 4
        height = font_size + 3
        x = max(0, min(box[0], image.width - width))
        y = max(0, box[1] - height)
        pen.rectangle(box, outline=colour, width=max(2, font_size // 6))
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + 2, y + height / 2), text, fill="black", font=font, anchor="lm")
    return image


def contact_sheet(pictures: Sequence[tuple[ImageSource, Detections]], scores: bool = True) -> Image.Image:
    """Each is scaled to its cell before it is drawn on, so the names stay readable."""
    width, height = SHEET_CELL
    columns = min(SHEET_COLUMNS, max(1, len(pictures)))
    sheet = Image.new("RGB", (columns * width, max(1, math.ceil(len(pictures) / columns)) * height), "white")
    for place, (source, found) in enumerate(pictures):
        image = load_image(source, found.value_range)
        scale = min((width - 4) / image.width, (height - 4) / image.height)
        small = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
        drawn = draw(small, replace(found, boxes=found.boxes * np.float32(scale)), scores)
        sheet.paste(drawn, (place % columns * width + 2, place // columns * height + 2))
    return sheet


def data_url(image: Image.Image, longest_side: int) -> str:
    """For a page that needs no other file. The image is shrunk in place."""
    image.thumbnail((longest_side, longest_side))
    return "data:image/jpeg;base64," + base64.b64encode(image_bytes(image, Path("image.jpg"))).decode()


def image_bytes(image: Image.Image, path: Path) -> bytes:
    """The content of an image file of that name."""
    buffer = io.BytesIO()
    image.save(buffer, Image.registered_extensions()[path.suffix.lower()], quality=90)
    return buffer.getvalue()
