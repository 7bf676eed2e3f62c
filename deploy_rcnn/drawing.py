"""Boxes on a picture."""

import colorsys
import io
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from deploy_rcnn.detections import Detections
from deploy_rcnn.preprocess import ImageSource, load_image


def class_colour(label: int) -> tuple[int, ...]:
    """A light colour. Steps of the golden ratio round the hue circle keep neighbouring labels far apart."""
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.55, 1))


def draw(source: ImageSource, found: Detections) -> Image.Image:
    """A copy of the image with each detection's box, class and score on it."""
    image = load_image(source).copy()
    pen = ImageDraw.Draw(image)
    font_size = max(10, max(image.size) // 50)
    font = ImageFont.load_default(font_size)
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    for box, score, label in reversed(list(rows)):  # the best goes on top
        colour, text = class_colour(label), f"{found.classes[label]} {score:.2f}"
        width, height = pen.textlength(text, font) + 4, font_size + 3
        x, y = max(0, min(box[0], image.width - width)), max(0, box[1] - height)
        pen.rectangle(box, outline=colour, width=max(1, font_size // 6))
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + 2, y), text, fill="black", font=font)
    return image


def image_bytes(image: Image.Image, path: Path) -> bytes:
    """The content of an image file of that name."""
    buffer = io.BytesIO()
    image.save(buffer, Image.registered_extensions()[path.suffix.lower()], quality=90)
    return buffer.getvalue()
