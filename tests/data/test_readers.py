import json

import pytest
from PIL import Image

from deploy_rcnn.data import read_dataset
from deploy_rcnn.errors import UserError


def write_image(path, size=(40, 30), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path, comment=str(path), **options)  # so that none is a copy of another


def write_voc(path, objects, filename="a.jpg", size=(40, 30), encoding="utf-8"):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    body = "".join(
        f"<object><name>{name}</name><bndbox>{corners.format(*box)}</bndbox></object>\r\n" for name, box in objects
    )
    head = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"<annotation>{head}{body}</annotation>", encoding)


def write_coco(path, categories, annotations, file_name="a.jpg", encoding="utf-8"):
    rows = [{"id": 0, "image_id": 0, "bbox": [1, 2, 10, 20], **row} for row in annotations]
    document = {"images": [{"id": 0, "file_name": file_name}], "categories": categories, "annotations": rows}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, ensure_ascii=False), encoding)


@pytest.fixture
def folder(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    return tmp_path


def test_bad_boxes_are_dropped_or_clipped_and_named(folder):
    boxes = [(5, 5, 5, 9), (-3, 4, 50, 20), (9, 8, 1.5, 2), (45, 0, 60, 9), ("nan", 0, 5, 5)]
    write_voc(folder / "a.xml", [("cat", box) for box in boxes])
    dataset = read_dataset(folder)
    assert dataset.samples[0].boxes.tolist() == [[0, 4, 40, 20], [1.5, 2, 9, 8]]
    assert [problem.split()[-1] for problem in dataset.problems] == ["dropped.", "clipped.", "dropped.", "dropped."]
    assert all("a.xml" in problem for problem in dataset.problems)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.jpg", r"C:\Users\me\images\a.jpg", "/gone/A.JPG", "a.png"])
@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_files_as_users_save_them_read_as_meant(folder, kind, name, encoding):
    if kind == "voc":
        write_voc(folder / "Annotations/a.XML", [(" gâteau ", (1, 2, 11, 22))], name, (0, 0), encoding)
    else:
        write_coco(folder / "Annotations/x.json", [{"id": 1, "name": "gâteau"}], [{"category_id": 1}], name, encoding)
    (folder / "Annotations/._a.xml").write_bytes(b"\0\5")
    for path in (folder, folder / "Annotations"):
        dataset = read_dataset(path)
        assert (dataset.classes, dataset.problems) == (("gâteau",), [])
        assert [(s.image.name, s.size, s.boxes.tolist()) for s in dataset.samples] == [
            ("a.jpg", (30, 40), [[1, 2, 11, 22]])
        ]


def test_category_ids_are_kept_and_roboflows_parent_is_no_class(folder):
    categories = [{"id": n, "name": f"c{n}", "supercategory": "things"} for n in (90, 0, 7)]
    write_coco(
        folder / "x.json", [*categories, {"id": 3, "name": "things", "supercategory": "none"}], [{"category_id": 90}]
    )
    dataset = read_dataset(folder / "x.json")
    assert (dataset.classes, dataset.category_ids) == (("c0", "c7", "c90"), (0, 7, 90))
    assert dataset.samples[0].labels.tolist() == [2]


def test_splits_join_their_classes_by_name_and_find_their_own_images(tmp_path):
    for split, names in (("train", ["cat", "dog"]), ("val", ["dog", "cat"])):
        write_image(tmp_path / f"{split}2017/a.jpg")
        categories = [{"id": number, "name": name} for number, name in enumerate(names)]
        write_coco(tmp_path / f"annotations/instances_{split}2017.json", categories, [{"category_id": 0}])
    splits = read_dataset(tmp_path).splits
    assert {name: (s.image.parent.name, s.labels.tolist()) for name, (s,) in splits.items()} == {
        "train": ("train2017", [0]),
        "val": ("val2017", [1]),
    }


def test_boxes_are_on_the_upright_picture_and_a_size_that_disagrees_is_named(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, stated in (("a", (30, 40)), ("b", (40, 30))):
        write_image(tmp_path / f"{name}.jpg", exif=exif)
        write_voc(tmp_path / f"{name}.xml", [("cat", (1, 20, 9, 38))], f"{name}.jpg", stated)
    dataset = read_dataset(tmp_path)
    assert [(s.size, s.boxes.tolist()) for s in dataset.samples] == [((40, 30), [[1, 20, 9, 38]])]
    assert "b.xml says that b.jpg is 40 wide" in dataset.problems[0]


@pytest.mark.parametrize(
    ("annotations", "file_name", "message"),
    [
        ([{"category_id": 1, "iscrowd": 1}], "a.jpg", "Every annotation .* has iscrowd 1"),
        ([{"category_id": 1.0, "iscrowd": 1.0}], "a.jpg", "Every annotation .* has iscrowd 1"),
        ([], "a.jpg", "no image with a usable box"),
        ([{"category_id": 2}], "a.jpg", "category 2, which it does not list"),
        ([{"category_id": 1, "bbox": [1, 2]}], "a.jpg", r"x.json is not a valid COCO file.*image 0 has no bbox"),
        ([{"category_id": 1}], "gone.jpg", "gone.jpg, which is not in .*--images"),
    ],
)
def test_a_data_set_that_cannot_be_used_says_why(folder, annotations, file_name, message):
    write_coco(folder / "x.json", [{"id": 1, "name": "cat"}], annotations, file_name)
    with pytest.raises(UserError, match=message):
        read_dataset(folder)


@pytest.mark.parametrize("name", ["a.xml", "x.json"])
def test_a_file_cut_anywhere_is_named(folder, name):
    if name == "a.xml":
        write_voc(folder / name, [("cat", (1, 2, 3, 4))])
    else:
        write_coco(folder / name, [{"id": 1, "name": "cat"}], [{"category_id": 1}])
    whole = (folder / name).read_bytes()
    for length in range(0, len(whole), 7):
        (folder / name).write_bytes(whole[:length])
        with pytest.raises(UserError, match=name):
            read_dataset(folder)


def test_bccd(real_data, command):
    summary = command("data", real_data / "bccd", "--json").json
    assert summary["classes"] == ["Platelets", "RBC", "WBC"]
    assert {name: split["images"] for name, split in summary["splits"].items()} == {"train": 205, "val": 87, "test": 72}
    assert (sum(split["boxes"] for split in summary["splits"].values()), len(summary["problems"])) == (4888 - 2, 2)
