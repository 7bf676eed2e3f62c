"""Train with no option but the minutes, each seed in a process of its own, and score the best checkpoint.

python -m tools.training_accuracy DATA OUT MINUTES [--seeds N] [--split NAME] [--images DIR]

DATA may also be `small` or `long`, for drawings of very small or very long objects.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

# The least and the most of an object's length and of its breadth, in a 480x640 image.
DRAWN = {"small": ((6, 12), (6, 12)), "long": ((120, 400), (8, 20))}


def write_bars(folder: Path, kind: str) -> None:
    """Red and green bars, lying or standing, among round shapes that are not labelled."""
    import numpy as np
    from PIL import Image, ImageDraw

    rng = np.random.default_rng(0)
    for split, count in (("train", 200), ("val", 30), ("test", 50)):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image = Image.fromarray(rng.integers(0, 130, (24, 32, 3), np.uint8)).resize((640, 480))
            pen = ImageDraw.Draw(image)
            rows = []
            for _ in range(5):
                pen.circle(rng.uniform(0, 480, 2).tolist(), rng.uniform(10, 30), tuple(rng.integers(100, 256, 3)))
            for label in rng.integers(2, size=5):
                width, height = rng.permutation([rng.integers(*limits) for limits in DRAWN[kind]])
                x, y = rng.integers(640 - width), rng.integers(480 - height)
                pen.rectangle((x, y, x + width - 1, y + height - 1), ("tomato", "limegreen")[label])
                rows.append(f"{label} {(x + width / 2) / 640} {(y + height / 2) / 480} {width / 640} {height / 480}\n")
            image.save(folder / split / f"{split}{number}.jpg", quality=92)
            (folder / split / f"{split}{number}.txt").write_text("".join(rows))
    (folder / "classes.txt").write_text("red\ngreen\n")


def one_run(options: Any, seed: int, launched: float) -> dict[str, Any]:
    """As `deploy-rcnn train`, without the export that follows."""
    from deploy_rcnn import workflows
    from deploy_rcnn.workflows.training import learn_only

    run = options.out / f"seed{seed}"
    more = json.loads(options.settings)
    learnt = learn_only(
        options.data, run, images=options.images, minutes=options.minutes, seed=seed, started=launched, **more
    )
    last = (run / "metrics.csv").read_text().splitlines()[-1].split(",")
    scored = learnt.metrics
    if options.split != "val":
        scored = workflows.evaluate(
            run / "best.safetensors", options.data, split=options.split, images=options.images
        ).metrics
    return {
        "epochs": float(last[1]),
        "seconds": float(last[2]),
        "val": learnt.metrics.ap,
        "ap": scored.ap,
        "ap50": scored.ap50,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("data", Path), ("out", Path), ("minutes", float)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", default="test", help="choose settings by val, and score test once")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--settings", default="{}", help="JSON, to try others than the fitted ones")
    options = parser.parse_args()
    results = []
    if (drawn := str(options.data)) in DRAWN:
        options.data = options.out / "data"
        write_bars(options.data, drawn)
    for seed in range(options.seeds):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            results.append(fresh.submit(one_run, options, seed, time.monotonic()).result())
        print(f"seed {seed}:", ", ".join(f"{name} {value:.3f}" for name, value in results[-1].items()), flush=True)
    print(f"median {options.split} AP: {statistics.median(result['ap'] for result in results):.3f}")


if __name__ == "__main__":
    main()
