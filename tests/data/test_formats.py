import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from deploy_rcnn.data import read_dataset
from deploy_rcnn.errors import UserError

# Each holds a 200 x 100 image with a gâteau at [20, 10, 60, 50] and a dog at [100, 20, 180, 90].
STUDIO = [
    {"x": 10, "y": 10, "width": 20, "height": 40, "rectanglelabels": ["gâteau"], "original_width": 200},
    {"points": [[50, 20], [90, 50], [70, 90]], "polygonlabels": ["dog"], "original_width": 200},
]
YOLO_ROWS = "1 0.2 0.3 0.2 0.4\n0 0.5 0.2 0.9 0.5 0.7 0.9\n"
CORNERS = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
VOC_BOX = f"<object><name>{{}}</name><bndbox>{CORNERS}</bndbox></object>\n"
VOC_BOXES = VOC_BOX.format("gâteau", 20, 10, 60, 50) + VOC_BOX.format("dog", 100, 20, 180, 90)
FORMATS = {
    "COCO": {
        "a.json": {
            "images": [{"id": 5, "file_name": "a.jpg"}],
            "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "gâteau"}],
            "annotations": [
                {"image_id": 5, "category_id": 2, "bbox": [20, 10, 40, 40]},
                {"image_id": 5, "category_id": 1, "bbox": [], "segmentation": [[100, 20, 180, 50, 140, 90]]},
            ],
        }
    },
    "Pascal VOC": {"a.xml": f"<annotation>{VOC_BOXES}</annotation>"},
    "YOLO": {"data.yaml": "path: /gone/set\ntrain: images\nnames:\n  1: gâteau\n  0: dog\n", "labels/a.txt": YOLO_ROWS},
    "YOLO darknet": {"obj.names": "dog\ngâteau\n", "train.txt": "data\\images\\a.jpg\n", "images/a.txt": YOLO_ROWS},
    "YOLO labelImg": {"labels/classes.txt": "dog\ngâteau\n", "labels/a.txt": YOLO_ROWS},
    "CVAT": {
        "annotations.xml": '<annotations>\n<image name="a.jpg">'
        '<box label="gâteau" xtl="20" ytl="10" xbr="60" ybr="50"/>\n'
        '<polygon label="dog" points="100,20;180,50;140,90"/><tag label="day"/></image></annotations>'
    },
    "labelme": {
        "images/a.json": {
            "imagePath": "..\\old\\b.jpg",
            "shapes": [
                {"label": "gâteau", "points": [[60, 50], [20, 10]], "shape_type": "rectangle"},
                {"label": "dog", "points": [[100, 20], [110, 30], [105, 40]], "group_id": 0},
                {"label": "dog", "points": [[170, 80], [180, 90], [175, 70]], "group_id": 0},
            ],
        }
    },
    "Label Studio": {
        "export.json": [
            {
                "data": {"image": "/data/upload/3/0fe1a2b3-a.jpg"},
                "annotations": [{"result": [{"value": x} for x in STUDIO]}],
            }
        ]
    },
    "Label Studio MIN": {"export.json": [{"image": "/data/local-files/?d=set%20one/a.jpg", "label": STUDIO}]},
}
WAYS = {
    "clean": lambda name, text: (name, text),
    "a byte order mark": lambda name, text: (name, "\ufeff" + text),
    "CRLF": lambda name, text: (name, text.replace("\n", "\r\n")),
    "blank lines": lambda name, text: (name, text.replace("\n", "  \n\n")),
    "capitals": lambda name, text: ("{}.{}".format(name.rpartition(".")[0], name.rpartition(".")[2].upper()), text),
}


def write(folder, files, images=("images/a.jpg",), way=WAYS["clean"]):
    for name in (*files, *images):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in images:
        Image.new("RGB", (200, 100)).save(folder / name, comment=name)  # so that none is a copy of another
    for name, content in files.items():
        name, text = way(
            name, content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
        )
        (folder / name).write_bytes(text.encode())
    return folder


def boxes_of(dataset):
    return [
        [(dataset.classes[n], *box) for n, box in zip(x.labels, x.boxes.round(3).tolist(), strict=True)]
        for x in dataset.samples
    ]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_is_recognised_as_users_save_it(tmp_path, kind, way):
    dataset = read_dataset(write(tmp_path / "my données", FORMATS[kind], way=WAYS[way]))
    assert (dataset.classes, dataset.problems, kind.startswith(dataset.format)) == (("dog", "gâteau"), [], True)
    assert boxes_of(dataset) == [[("gâteau", 20, 10, 60, 50), ("dog", 100, 20, 180, 90)]]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_file_gives_our_error_or_sound_boxes(tmp_path, kind):
    rng, refused = np.random.default_rng(0), 0
    splices = [b"", b"null", b"-1", b"1e999", b"nan", b"[]", b"{}", b'"x"', b"\xff", b"\0", b"\n", b"9" * 400, b"true"]
    for path in (write(tmp_path, FORMATS[kind]) / name for name in FORMATS[kind]):
        whole = path.read_bytes()
        tokens = [match.span() for match in re.finditer(rb'"[^"]*"|[\w.]+|\[[^\[\]]*\]|\{[^{}]*\}', whole)]
        for _ in range(150):
            start, end = (
                tokens[rng.integers(len(tokens))] if rng.random() < 0.8 else sorted(rng.integers(len(whole), size=2))
            )
            path.write_bytes(whole[:start] + splices[rng.integers(len(splices))] + whole[end:])
            try:
                assert all(((x.boxes >= 0) & (x.boxes <= 200)).all() for x in read_dataset(tmp_path).samples)
            except UserError:
                refused += 1
        path.write_bytes(whole)
    assert refused > 20


ROBOFLOW = {"train/labels/a.txt": "0 .5 .5 .5 .5", "train/labels/b.txt": "", "valid/labels/a.txt": "1 .5 .5 .1 .1"}
ROBOFLOW_IMAGES = ["train/images/a.jpg", "train/images/b.jpg", "train/images/c.jpg", "valid/images/a.jpg"]


@pytest.mark.parametrize("given", ["", "data.yaml"])
@pytest.mark.parametrize("start", ["../", "/content/gone/", "C:\\Users\\me\\set\\", "./"])
def test_yolo_splits_are_found_beside_the_file_and_images_with_no_rows_are_background(tmp_path, start, given):
    write(tmp_path, {}, ["train/images/other.jpg"])  # where `../train` really leads
    config = f"train: {start}train/images\nval: {start}valid/images\ntest:\nnc: 2\nnames: [no, 010]\n"
    dataset = read_dataset(write(tmp_path / "set", {"data.yaml": config, **ROBOFLOW}, ROBOFLOW_IMAGES) / given)
    assert {name: [x.labels.tolist() for x in own] for name, own in dataset.splits.items()} == {
        "train": [[0], [], []],
        "val": [[1]],
    }
    assert (dataset.classes, dataset.category_ids, dataset.problems) == (("no", "010"), (0, 1), [])


def test_a_yolo_file_may_point_elsewhere_and_may_give_one_folder_for_both_splits(tmp_path):
    write(tmp_path / "set", ROBOFLOW, ROBOFLOW_IMAGES)
    write(tmp_path / "configs", {"c.yaml": "path: ../set\ntrain: [train/images]\nval: train/images\nnames: [a, b]"}, ())
    dataset = read_dataset(tmp_path / "configs/c.yaml")
    assert ({name: len(own) for name, own in dataset.splits.items()}, len(dataset.problems)) == ({"train": 3}, 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 50 50 20 20", "not in shares"),
        ("2 .5 .5 .1 .1", "class 2 is not among"),
        ("0 0,5 0,5 0,1 0,1", "is not a class number"),
        ("0 .5 .5", "is not a class number"),
    ],
)
def test_a_yolo_row_that_is_ambiguous_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=f"a.txt.*{message}"):
        read_dataset(write(tmp_path, {**FORMATS["YOLO"], "labels/a.txt": row}))


def test_cvat_turns_boxes_about_their_centre_and_reads_tracks(tmp_path):
    shapes = '<box label="a" xtl="80" ytl="40" xbr="120" ybr="60" rotation="90"/>'
    shapes += '<ellipse label="a" cx="50" cy="50" rx="20" ry="5"/>'
    track = '<track label="a"><box frame="7" xtl="1" ytl="2" xbr="3" ybr="4" outside="0"/>'
    track += '<box frame="8" outside="1"/></track>'
    text = f'<annotations><image name="a.jpg">{shapes}<points label="a" points="1,2"/></image>{track}</annotations>'
    dataset = read_dataset(write(tmp_path, {"x.xml": text}, ["a.jpg", "frame_000007.PNG"]))
    assert boxes_of(dataset) == [[("a", 90, 30, 110, 70), ("a", 30, 45, 70, 55)], [("a", 1, 2, 3, 4)]]
    assert "(points) give no box" in dataset.problems[0]


def test_label_studio_turns_boxes_about_their_corner_and_takes_one_annotation_an_image(tmp_path):
    turned = [
        {"id": "r", "value": {"x": 50, "y": 10, "width": 20, "height": 20, "rotation": 90}},
        {"id": "r", "value": {"labels": ["a"]}},
    ]
    other = {"result": [{"value": STUDIO[0]}]}
    annotations = [
        other | {"updated_at": "2024"},
        {"result": turned, "updated_at": "2025"},
        other | {"was_cancelled": True, "updated_at": "2026"},
    ]
    tasks = [
        {"data": {"image": "a.jpg"}, "annotations": annotations},
        {"data": {"image": "b.jpg"}, "annotations": [], "predictions": [other]},
    ]
    dataset = read_dataset(write(tmp_path, {"x.json": tasks}, ["a.jpg", "b.jpg"]))
    assert (boxes_of(dataset), "nobody has labelled b.jpg" in dataset.problems[0]) == ([[("a", 80, 10, 100, 50)]], True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>'}, "XML entity"),
        ({"a.json": "[" * 100_000}, "not readable JSON"),
        ({"a.yaml": "[" * 2000}, "not readable YAML"),
        ({"a.yaml": "#" * 3_000_000}, "limit for such a file is 2 MB"),
        ({"obj.names": "a\n", "labels/a.txt": "0 .5 .5 .1 .1\n" * 50_001}, "limit is 50000"),
        ({"obj.names": "\n".join(map(str, range(20_001)))}, "limit is 20000"),
        (FORMATS["CVAT"] | FORMATS["labelme"], "both CVAT and labelme"),
    ],
)
def test_what_is_past_a_limit_or_ambiguous_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write(tmp_path, files))


def test_data_names_an_image_that_does_not_decode_and_draws_a_sheet(tmp_path, command):
    write(tmp_path, {**FORMATS["YOLO"], "labels/b.txt": "0 .5 .5 .5 .5"}, ["images/a.jpg", "images/b.jpg"])
    (tmp_path / "images/b.jpg").write_bytes((tmp_path / "images/b.jpg").read_bytes()[:-100])
    summary = command("data", tmp_path, "--sheet", tmp_path / "sheet.png", "--json").json
    assert (summary["per_class"]["gâteau"], len(summary["problems"])) == ({"boxes": 1, "sides": [40, 40, 40]}, 1)
    assert "b.jpg" in summary["problems"][0]
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert sheet[2 + round(90 * 2.38), 250:420].any(1).all()  # the dog's lower edge, on a black picture
    assert "gâteau" in command("data", tmp_path).out


@pytest.mark.parametrize("name", ["coco_format_v1", "coco_format_v2", "cvat_format", "yolo_format", "labelme_format"])
def test_voc100_has_the_same_boxes_in_each_format(real_data, name):
    def by_image(folder):
        dataset = read_dataset(real_data / "voc100/gts" / folder, real_data / "voc100/images")
        return {
            x.image.name: sorted((n, *np.round(box, 1)) for n, *box in own)
            for x, own in zip(dataset.samples, boxes_of(dataset), strict=True)
        }

    expected, found = by_image("pascalvoc_format"), by_image(name)
    assert (len(expected), sum(map(len, expected.values())), len(found)) == (100, 273, 4 if "labelme" in name else 100)
    assert found == {image: expected[image] for image in found}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("coco_dataset", {"train": (1, 1), "val": (1, 2)}),
        ("cvat_dataset/for_images/export_project", {"test": (2, 2), "train": (2, 2), "val": (2, 2)}),
        ("cvat_dataset/for_images/export_task", {"train": (2, 1)}),
        *((f"roboflow_dataset/{kind}", {"train": (2, 2), "val": (1, 2)}) for kind in ("coco", "voc", "yolo")),
        ("voc_dataset", {"train": (1, 2)}),
        ("yolo_dataset/annotations", {"all": (1, 2)}),
        ("yolo_dataset/labels", {"train": (1, 2), "val": (1, 2)}),
        ("yolo_dataset/strict", {"train": (1, 2)}),
    ],
)
def test_the_layouts_of_labelling_tools(real_data, tmp_path, path, expected):
    for image in shutil.copytree(real_data / "layouts" / path, tmp_path / "set", copy_function=shutil.copyfile).rglob(
        "*.jpg"
    ):
        image.write_bytes(image.read_bytes() + bytes(image))  # these sets have one picture in every split
    splits = read_dataset(tmp_path / "set").splits
    assert {name: (len(own), sum(len(x.boxes) for x in own)) for name, own in splits.items()} == expected


def test_names_that_look_the_same_are_one_class_and_near_ones_are_pointed_out(tmp_path):
    shapes = [{"label": name, "points": [[1, 2], [30, 40]]} for name in ("caf\u00e9", "cafe\u0301", "dog", "Dog")]
    dataset = read_dataset(write(tmp_path, {"a.json": {"shapes": shapes}}))
    assert (len(dataset.classes), dataset.samples[0].labels.tolist()) == (3, [1, 1, 2, 0])
    assert dataset.problems == ["'Dog' and 'dog' are two classes. If they are one, rename either."]
