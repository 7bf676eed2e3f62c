"""Find objects through Triton Inference Server: python client.py [--url HOST:PORT] IMAGE...

It needs `pip install "tritonclient[grpc]" pillow opencv-python-headless`, and beside it model.json and the folder
preprocessing, which is the code that prepared the model's images in training.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import tritonclient.grpc as triton
from preprocessing.config import Resize
from preprocessing.decoding import count_pages, decode_pages
from preprocessing.errors import UserError
from preprocessing.preprocess import ImageSource, pad_batch, prepare

OUTPUTS = ("num_detections", "detection_boxes", "detection_scores", "detection_classes")


def read_model(path: Path) -> dict[str, Any]:
    model = json.loads(path.read_bytes())
    rule = {name: tuple(value) if isinstance(value, list) else value for name, value in model["resize"].items()}
    return model | {"resize": Resize(**rule)}


def detect(server: Any, model: dict[str, Any], image: ImageSource, threshold: float) -> list[dict[str, Any]]:
    """Boxes are x1, y1, x2, y2 in the upright picture's own pixels."""
    prepared = prepare(image, model["resize"])
    pixels, sizes = pad_batch([prepared.pixels], prepared.input_size)
    inputs = [triton.InferInput("images", pixels.shape, "UINT8"), triton.InferInput("image_sizes", [1, 2], "INT32")]
    inputs[0].set_data_from_numpy(pixels)
    inputs[1].set_data_from_numpy(sizes)
    reply = server.infer(model["name"], inputs)
    (count,), boxes, scores, labels = (reply.as_numpy(name)[0] for name in OUTPUTS)
    boxes = prepared.to_original(boxes)
    return [
        {"box": boxes[row].tolist(), "score": float(scores[row]), "label": model["classes"][labels[row]]}
        for row in range(count)
        if scores[row] >= threshold
    ]


def detect_in_file(server: Any, model: dict[str, Any], path: Path, threshold: float) -> list[dict[str, Any]]:
    """An item for each page."""
    if count_pages(path) == 1:
        return [{"image": str(path), "detections": detect(server, model, path, threshold)}]
    return [
        {"image": str(path), "frame": number, "detections": detect(server, model, page, threshold)}
        for number, page in enumerate(decode_pages(path))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--url", default="localhost:8001", help="the server's gRPC address")
    parser.add_argument("--threshold", type=float, default=0.5)
    options = parser.parse_args()
    model = read_model(Path(__file__).with_name("model.json"))
    try:
        with triton.InferenceServerClient(options.url) as server:
            found = [item for path in options.images for item in detect_in_file(server, model, path, options.threshold)]
    except (OSError, UserError, triton.InferenceServerException) as error:
        parser.exit(2, f"error: {error}\n")
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
