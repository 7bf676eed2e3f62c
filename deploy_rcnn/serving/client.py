"""Find objects through Triton Inference Server: python client.py [--url HOST:PORT] IMAGE...

It needs `pip install "tritonclient[grpc]" pillow opencv-python-headless`, and model.json beside it.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tritonclient.grpc as triton
from PIL import Image, ImageOps

OUTPUTS = ("num_detections", "detection_boxes", "detection_scores", "detection_classes")


def load(path: Path) -> Image.Image:
    image: Image.Image = Image.open(path)
    image.getexif()  # which the image remembers
    image.info.pop("exif", None)  # or Pillow would write the other tags back, and fail on those that a camera mistyped
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def resized(image: Image.Image, rule: dict[str, Any]) -> np.ndarray:
    """As the model was trained to see it."""
    if rule["fixed"]:
        scale = min(rule["fixed"][0] / image.height, rule["fixed"][1] / image.width)
    elif rule["keep_size"]:
        scale = 1
    else:
        scale = min(rule["short_side"] / min(image.size), rule["long_side"] / max(image.size))
    nudge = 0 if rule["method"] == "torchvision" and not rule["fixed"] else 0.5
    size = max(1, int(image.width * scale + nudge)), max(1, int(image.height * scale + nudge))
    if rule["method"] == "pillow":
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
    if rule["method"] == "opencv":
        return cv2.resize(np.asarray(image), size)
    return cv2.convertScaleAbs(cv2.resize(np.asarray(image, np.float32), size))


def detect(server: Any, model: dict[str, Any], image: Image.Image, threshold: float) -> list[dict[str, Any]]:
    """Boxes are x1, y1, x2, y2 in the upright picture's own pixels."""
    rule = model["resize"]
    pixels = resized(image, rule)
    height, width = size = pixels.shape[:2]
    rows, columns = rule["fixed"] or [math.ceil(side / rule["pad_multiple"]) * rule["pad_multiple"] for side in size]
    padded = np.pad(pixels, [(0, rows - height), (0, columns - width), (0, 0)])
    inputs = [
        triton.InferInput("images", [1, rows, columns, 3], "UINT8"),
        triton.InferInput("image_sizes", [1, 2], "INT32"),
    ]
    inputs[0].set_data_from_numpy(padded[None])
    inputs[1].set_data_from_numpy(np.array([size], np.int32))
    reply = server.infer(model["name"], inputs)
    (count,), boxes, scores, labels = (reply.as_numpy(name)[0] for name in OUTPUTS)
    boxes = np.minimum(boxes * np.tile([image.width / width, image.height / height], 2), image.size * 2)
    return [
        {"box": boxes[row].tolist(), "score": float(scores[row]), "label": model["classes"][labels[row]]}
        for row in range(count)
        if scores[row] >= threshold
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--url", default="localhost:8001", help="the server's gRPC address")
    parser.add_argument("--threshold", type=float, default=0.5)
    options = parser.parse_args()
    model = json.loads(Path(__file__).with_name("model.json").read_bytes())
    try:
        with triton.InferenceServerClient(options.url) as server:
            found = [
                {"image": str(x), "detections": detect(server, model, load(x), options.threshold)}
                for x in options.images
            ]
    except (OSError, triton.InferenceServerException) as error:
        parser.exit(2, f"error: {error}\n")
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
