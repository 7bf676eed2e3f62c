import json
from collections import defaultdict

import numpy as np
import pytest

from deploy_rcnn.data import Sample, read_dataset
from deploy_rcnn.detections import Detections
from deploy_rcnn.validate import coco_matching
from deploy_rcnn.validate.metrics import average_precision

CLASSES = ("cat", "dog")


def sample(boxes, labels, crowd=None):
    crowd = np.array(crowd or [False] * len(labels))
    return Sample(None, (999, 999), np.array(boxes, float), np.array(labels), crowd, np.ones(len(labels)))


def found(boxes, scores, labels, classes=CLASSES):
    return Detections(np.array(boxes, "f4").reshape(-1, 4), np.array(scores, "f4"), np.array(labels, "i4"), classes)


def test_perfect_detections_score_1_whatever_the_class_order_and_however_many():
    boxes = [[5 * i, 0, 5 * i + 4, 4] for i in range(150)]
    metrics = average_precision(
        [sample(boxes, [0] * 150)], [found(boxes, [0.9] * 150, [1] * 150, CLASSES[::-1])], CLASSES
    )
    assert (metrics.ap, metrics.per_class) == (pytest.approx(1), {"cat": pytest.approx(1)})


def test_no_detections_score_0():
    assert average_precision([sample([[0, 0, 4, 4]], [0])], [found([], [], [])], CLASSES).ap == 0


def test_an_iou_of_062_counts_at_three_of_ten_thresholds_and_crowds_are_ignored():
    truth = sample([[0, 0, 100, 100], [500, 500, 900, 900]], [1, 1], [False, True])
    metrics = average_precision([truth], [found([[600, 600, 650, 650], [0, 0, 100, 62]], [0.9, 0.8], [1, 1])], CLASSES)
    assert (metrics.ap, metrics.ap50, metrics.ap75) == pytest.approx((0.3, 1, 0))


def random_scene(rng):
    """On a coarse grid and with few scores, so that IoUs tie, meet the thresholds exactly and straddle the sizes."""
    corners = rng.integers(0, 6, (rng.integers(0, 12), 2)) * 8
    boxes = np.hstack([corners, corners + rng.choice([24, 32, 40, 64, 96, 104], corners.shape)]).astype(float)
    labels, areas = rng.integers(0, 2, len(boxes)), (boxes[:, 2:] - boxes[:, :2]).prod(1)
    truth = Sample(None, (999, 999), boxes, labels, rng.random(len(boxes)) < 0.15, areas * rng.choice([0.7, 1]))
    near = rng.permutation(np.vstack([boxes, boxes, boxes, [[0, 0, 50, 50]]]))
    near += rng.choice([-8, 0, 0, 0, 4], near.shape)
    return truth, found(near, rng.integers(1, 9, len(near)) / 10, rng.integers(0, 2, len(near)))


@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_pycocotools_on_ties_crowds_and_sizes(seed, monkeypatch):
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    monkeypatch.setattr(coco_matching, "PAIRS_AT_ONCE", 50)
    rng, truth = np.random.default_rng(seed), coco.COCO()
    samples, results = zip(*(random_scene(rng) for _ in range(15)), strict=True)

    def rows(scenes, **columns):
        return [
            {"image_id": image, "category_id": label, "bbox": [*box[:2], *box[2:] - box[:2]]}
            | {key: getattr(x, name)[row] for key, name in columns.items()}
            for image, x in enumerate(scenes)
            for row, (box, label) in enumerate(zip(x.boxes.astype(float), x.labels, strict=True))
        ]

    annotations = [{"id": n, **row} for n, row in enumerate(rows(samples, area="areas", iscrowd="crowd"), start=1)]
    ids = [{"id": number} for number in range(15)]
    truth.dataset = {"info": {}, "images": ids, "categories": ids[:2], "annotations": annotations}
    truth.createIndex()
    theirs = COCOeval(truth, truth.loadRes(rows(results, score="scores")), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()

    ours = average_precision(samples, results, CLASSES)
    assert 0.05 < ours.ap < 0.95
    sizes = [ours.by_size.get(name, -1) for name in ("small", "medium", "large")]
    assert [ours.ap, ours.ap50, ours.ap75, *sizes] == pytest.approx(theirs.stats[:6], abs=1e-9)
    assert list(ours.per_class.values()) == pytest.approx(theirs.eval["precision"][..., 0, -1].mean((0, 1)), abs=1e-9)


def test_agrees_with_pycocotools_on_a_real_detectors_results(real_data):
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    path = real_data / "voc100/gts/coco_format_v1/instances_default.json"
    dataset, truth = read_dataset(path, real_data / "voc100/images"), coco.COCO(path)
    guesses = json.loads((real_data / "voc100/dets/coco_format/coco_dets.json").read_text())
    names, samples = [category["name"] for category in guesses["categories"]], dataset.samples
    image_ids = {image["file_name"]: image["id"] for image in truth.dataset["images"]}
    category_ids = dict(zip(dataset.classes, dataset.category_ids, strict=True))
    rows, results = defaultdict(list), []
    for row in guesses["annotations"]:
        (x, y, width, height), image = row["bbox"], guesses["images"][row["image_id"]]["file_name"]
        rows[image].append(([x, y, x + width, y + height], row["score"], row["category_id"]))
        results.append({**row, "image_id": image_ids[image], "category_id": category_ids[names[row["category_id"]]]})
    theirs = COCOeval(truth, truth.loadRes(results), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()

    ours = [found(*(list(zip(*rows[s.image.name], strict=True)) or [[]] * 3), tuple(names)) for s in samples]
    metrics = average_precision(samples, ours, dataset.classes)
    assert metrics.ap > 0.2
    assert (metrics.ap, metrics.ap50, metrics.ap75) == pytest.approx(theirs.stats[:3], abs=1e-6)
    assert list(metrics.by_size.values()) == pytest.approx(theirs.stats[3:6], abs=1e-6)

    matched = [x for x in theirs.evalImgs if x and x["aRng"] == theirs.params.areaRng[0]]
    scores, hits = (np.concatenate([np.atleast_2d(x[key])[0] for x in matched]) for key in ("dtScores", "dtMatches"))
    points = [((hits[scores >= cut] > 0).mean(), (hits[scores >= cut] > 0).sum() / 273) for cut in scores]
    best = int(np.argmax([p * r / (p + r) for p, r in points]))
    assert (metrics.threshold, metrics.precision, metrics.recall) == pytest.approx((scores[best], *points[best]))
