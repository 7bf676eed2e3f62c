"""A label stays with its own picture, every labelled image is used or named, and no image is in two splits."""

import cProfile
import json
import pstats
import shutil
from pathlib import Path

import pytest

from deploy_rcnn.data import read_dataset
from deploy_rcnn.data.copies import find_copies
from deploy_rcnn.errors import UserError
from tests.data.test_formats import VOC_BOX, boxes_of, write

BOX = (20, 10, 60, 50)
ROW = "0 .2 .3 .2 .4\n"


def voc(name="cat", filename="", box=BOX):
    return f"<annotation><filename>{filename}</filename>{VOC_BOX.format(name, *box)}</annotation>"


def coco(*names, category="cat", **more):
    return {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
        "categories": [{"id": 1, "name": category}],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [20, 10, 40, 40], **more} for n in range(len(names))],
    }


def labelme(path):
    return {"imagePath": path, "shapes": [{"label": "cat", "points": [[20, 10], [60, 50]]}]}


def read(folder, files, images):
    """Each split's labelled images, and the problems as one text."""
    dataset = read_dataset(write(folder, files, images.split()))
    splits = {
        name: " ".join(sorted(x.image.relative_to(folder).as_posix() for x in own if len(x.boxes)))
        for name, own in dataset.splits.items()
    }
    return splits, "\n".join(dataset.problems).replace(f"{folder}/", "")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"a.json": coco("val/1.jpg", "val/2.jpg")}, "val/1.jpg"),
        ({"a.json": coco("C:\\set\\val\\1.jpg", "C:\\set\\val\\2.jpg")}, "val/1.jpg"),
        ({"a.json": coco("gone/1.jpg", "val/2.jpg")}, "gone/1.jpg"),
        ({"annotations/instances_val.json": coco("1.jpg", "2.jpg")}, "instances_val.json names 1.jpg"),
        ({"val/a.json": coco("1.jpg", "2.jpg")}, "val/a.json names 1.jpg"),
        ({"val/1.xml": voc(filename="1.jpg"), "val/2.xml": voc()}, "val/1.xml"),
        ({"val/1.json": labelme("1.jpg"), "val/2.json": labelme("2.jpg")}, "val/1.json"),
        ({"val/1.txt": ROW, "val/2.txt": ROW, "classes.txt": "cat"}, "val/1.txt"),
        ({"a.csv": "val/1.jpg,20,10,60,50,cat\nval/2.jpg,20,10,60,50,cat"}, "val/1.jpg"),
    ],
)
@pytest.mark.parametrize(("own", "other"), [("val", "train"), ("cam2", "cam1")])
def test_the_boxes_of_a_missing_image_do_not_land_on_a_namesake(tmp_path, files, named, own, other):
    files = json.loads(json.dumps(files).replace("val", own))
    if any("instances_cam2" in name for name in files):  # its name tells no folder, so the other file's claim decides
        files["cam1/a.json"] = coco("1.jpg", category="dog")
    write(tmp_path, files, [f"{own}/2.jpg", f"{other}/1.jpg"])
    dataset = read_dataset(tmp_path)
    cats = [x.image for x, boxes in zip(dataset.samples, boxes_of(dataset), strict=True) if ("cat", *BOX) in boxes]
    assert cats == [tmp_path / own / "2.jpg"]
    assert [named.replace("val", own) in problem for problem in dataset.problems] == [True]


def test_parallel_folders_keep_their_labels_apart(tmp_path):
    files = {"classes.txt": "cat", **{f"labels/{name}.txt": ROW for name in ("a/2", "b/1", "b/2")}}
    splits, problems = read(tmp_path, files, "images/a/1.jpg images/a/2.jpg images/b/2.jpg")
    assert (splits, "labels/b/1.txt" in problems) == ({"all": "images/a/2.jpg images/b/2.jpg"}, True)


def test_images_that_one_yolo_file_could_label_are_not_background(tmp_path):
    dataset = read_dataset(
        write(tmp_path, {"a.txt": ROW, "b.txt": ROW, "classes.txt": "cat"}, ["a.jpg", "a.png", "b.jpg"])
    )
    assert ([x.image.name for x in dataset.samples], "could be" in dataset.problems[0]) == (["b.jpg"], True)


def test_a_stale_name_in_a_file_does_not_take_the_image_of_another(tmp_path):
    dataset = read_dataset(write(tmp_path, {"a.xml": voc("dog", "b.jpg"), "b.xml": voc("cat", "b.jpg")}, ["b.jpg"]))
    assert (boxes_of(dataset), "a.xml" in dataset.problems[0]) == ([[("cat", *BOX)]], True)


def test_two_paths_that_lead_to_one_file_are_both_left_out(tmp_path):
    splits, problems = read(tmp_path, {"a.json": coco("/x/1.jpg", "/y/1.jpg", "/y/2.jpg")}, "1.jpg 2.jpg")
    assert (splits, "/x/1.jpg" in problems, "/y/1.jpg" in problems) == ({"all": "2.jpg"}, True, True)


@pytest.mark.parametrize(
    ("files", "images", "expected"),
    [
        ({"a.json": coco("old/1.jpg", "old/2.jpg")}, "new/1.jpg new/2.jpg", {"all": "new/1.jpg new/2.jpg"}),
        ({"a.json": coco("/x/1.jpg", "/y/new/2.jpg")}, "new/1.jpg new/2.jpg", {"all": "new/1.jpg new/2.jpg"}),
        ({"a.json": coco("1.jpg", "b/1.jpg", "2.jpg")}, "1.jpg b/1.jpg c/2.jpg", {"all": "1.jpg b/1.jpg c/2.jpg"}),
        ({"b/1.json": labelme("../a/1.jpg")}, "a/2.jpg b/1.jpg", {"all": "b/1.jpg"}),
        ({"b/1.json": labelme("../a/1.jpg")}, "a/1.jpg c/1.jpg", {"all": "a/1.jpg"}),
        ({"val/1.xml": voc(filename="b.jpg")}, "train/1.jpg val/b.jpg", {"val": "val/b.jpg"}),
        ({"x/xml/1.xml": voc(filename="1.jpg")}, "images/1.jpg x/masks/1.png", {"all": "images/1.jpg"}),
        (
            {"train.json": coco("1.jpg"), "val.json": coco("2.jpg")},
            "train/1.jpg train/2.jpg",
            {"train": "train/1.jpg", "val": "train/2.jpg"},
        ),
    ],
)
def test_images_that_have_moved_are_still_found(tmp_path, files, images, expected):
    assert read(tmp_path, files, images) == (expected, "")


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("bus car lorry train", {"all": "bus car lorry train"}),
        ("invalid valid", {"all": "invalid valid"}),
        ("beaker flask test_tube", {"all": "beaker flask test_tube"}),
        ("bus car lorry test_tube train", {"all": "bus car lorry test_tube train"}),
        ("train/bus train/train val/bus val/train", {"train": "train/bus train/train", "val": "val/bus val/train"}),
        ("test/train test/val", {"train": "test/train", "val": "test/val"}),
        ("cats_train cats_val", {"train": "cats_train", "val": "cats_val"}),
        ("day1 day2 test", {"train": "day1 day2", "test": "test"}),
    ],
)
def test_a_folder_is_a_split_only_where_its_neighbours_agree(tmp_path, folders, expected):
    files = {f"{folder}/1.xml": voc() for folder in folders.split()}
    splits, problems = read(tmp_path, files, " ".join(files).replace(".xml", ".jpg"))
    assert ({name: own.replace("/1.jpg", "") for name, own in splits.items()}, problems) == (expected, "")


TWO = {"annotations/instances_train.json": coco("1.jpg"), "annotations/instances_val.json": coco("2.jpg")}
LISTS = {"ImageSets/Main/train.txt": "1", "ImageSets/Main/val.txt": "2"}
THREE_XML = {f"Annotations/{n}.xml": voc() for n in (1, 2, 3)}


@pytest.mark.parametrize(
    ("files", "training", "named"),
    [
        (TWO | {"annotations/instances_extra.json": coco("3.jpg")}, "1.jpg 3.jpg", "in no split: used for training"),
        (TWO | {"annotations/instances_trainval.json": coco("1.jpg", "2.jpg")}, "1.jpg", ""),
        (TWO | {"annotations/train_more.json": coco("3.jpg")}, "1.jpg 3.jpg", ""),
        (TWO | {"annotations/captions_train.json": {"images": [], "annotations": [{"caption": ""}]}}, "1.jpg", ""),
        ({"instances_train.json": coco("1.jpg"), "val.json": coco("2.jpg")}, "1.jpg", ""),
        (TWO | {"3.json": labelme("3.jpg")}, "1.jpg", "such as 3.jpg, are labelled only in labelme"),
        (TWO | {"1.txt": ROW, "3.txt": ROW}, "1.jpg", "1 images, such as 3.jpg, are labelled only in YOLO"),
        (TWO | {"annotations/log.json": "{}\n{}"}, "1.jpg", "log.json is not readable JSON"),
        (TWO | {"lvis.json": {"images": [{"id": 1}], "categories": []}}, "1.jpg", "lvis.json is not a valid COCO"),
        (TWO | {"more.csv": "image,x,y,w,h\n3.jpg,1,2,3,4"}, "1.jpg", "more.csv names images, but is not read"),
        (THREE_XML | LISTS, "1.jpg", "such as Annotations/3.xml: left out"),
        (TWO | {"annotations/instances_val.json": coco("1.jpg", "2.jpg")}, "1.jpg", "1.jpg is in the train and val"),
        (
            THREE_XML | LISTS | {"ImageSets/Main/val.txt": "2\n3", "ImageSets/Main/train.txt": "1\n3"},
            "1.jpg 3.jpg",
            "3.jpg is in the train and val",
        ),
    ],
)
def test_each_labelled_image_is_used_once_or_named(tmp_path, files, training, named):
    splits, problems = read(tmp_path, files, "1.jpg 2.jpg 3.jpg")
    assert splits == {"train": training, "val": "2.jpg"}
    assert named in problems if named else not problems


def test_a_batch_beside_the_splits_is_trained_on_and_named(tmp_path):
    files = {f"{folder}/1.xml": voc() for folder in ("train", "val", "batch2")}
    splits, problems = read(tmp_path, files, "train/1.jpg val/1.jpg batch2/1.jpg")
    assert (splits, "batch2" in problems) == ({"train": "batch2/1.jpg train/1.jpg", "val": "val/1.jpg"}, True)


def test_two_versions_of_a_coco_file_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"v1.json and .*v2.json both label"):
        read(tmp_path, {"v1.json": coco("1.jpg"), "v2.json": coco("1.jpg", category="dog")}, "1.jpg")


def test_an_image_that_is_listed_once_for_each_box_has_them_all(tmp_path):
    document = coco("1.jpg", "1.jpg")
    document["annotations"][1]["bbox"] = [1, 2, 3, 4]
    assert boxes_of(read_dataset(write(tmp_path, {"a.json": document}, ["1.jpg"]))) == [
        [("cat", *BOX), ("cat", 1, 2, 4, 6)]
    ]


@pytest.mark.parametrize(("suffix", "content"), [("xml", voc()), ("txt", ROW), ("json", labelme(""))])
def test_a_copy_in_a_later_split_is_left_out_and_named(tmp_path, suffix, content):
    stems = ["train/a", "val/b", "val/c", "test/d", "test/e"]
    write(tmp_path, {f"{stem}.{suffix}": content for stem in stems}, [f"{stem}.jpg" for stem in stems])
    shutil.copy(tmp_path / "train/a.jpg", tmp_path / "val/b.jpg")
    shutil.copy(tmp_path / "val/c.jpg", tmp_path / "test/d.jpg")
    splits, problems = read(tmp_path, {}, "")
    assert splits == {"train": "train/a.jpg", "val": "val/c.jpg", "test": "test/e.jpg"}
    assert "val/b.jpg, in the val split, is a copy of train/a.jpg" in problems


def test_only_files_that_agree_in_size_and_in_the_middle_are_read_whole(tmp_path, monkeypatch):
    whole = bytes(20_000)
    contents = {"a": whole, "copy": whole, "end": whole[1:] + b"x", "other": b"x" * 20_000, "longer": whole + b"\0"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    names, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: names.append(path.name) or read_bytes(path))
    first, *others = (tmp_path / name for name in contents)
    assert (find_copies(others, [first]), sorted(names)) == ({tmp_path / "copy": first}, ["a", "copy", "end"])


@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_the_work_grows_in_step_with_the_folders_that_share_names(tmp_path, kind):
    def calls(folders):
        images = [f"{folder}/{n}.jpg" for folder in range(folders) for n in range(3)]
        files = {"a.json": coco(*images)} if kind == "coco" else {x.replace("jpg", "xml"): voc() for x in images}
        profile = cProfile.Profile()
        dataset = profile.runcall(read_dataset, write(tmp_path / str(folders), files, images))
        assert (len(dataset.samples), dataset.problems) == (len(images), [])
        return pstats.Stats(profile).total_calls

    assert calls(100) < 4.4 * calls(25)


@pytest.mark.parametrize(
    ("split", "count", "found"), [("train", 1, "has 1 of"), ("val", 20, "has 0 of"), ("train", 20, None)]
)
def test_a_rare_class_is_pointed_out(tmp_path, split, count, found):
    files = {"classes.txt": "cat\ncta\nunused", "train/a.txt": ROW * 2000, "val/b.txt": ROW}
    files[f"{split}/c.txt"] = "1 .5 .5 .1 .1\n" * count
    _, problems = read(tmp_path, files, f"train/a.jpg val/b.jpg {split}/c.jpg")
    assert (f"'cta' {found}" in problems and "\n" not in problems) if found else not problems


def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path):
    for encoding, name in (("GBK", "汽车"), ("Shift_JIS", "自動車"), ("ISO-8859-1", "gâteau")):
        text = f'<?xml version="1.0" encoding="{encoding}"?>{voc(name)}'
        (write(tmp_path, {}) / "a.xml").write_bytes(text.encode(encoding))
        assert read_dataset(tmp_path).classes == (name,)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xml", voc("汽车")),
        ("a.json", json.dumps(coco("a.jpg", category="汽车"), ensure_ascii=False)),
        ("classes.txt", "汽车"),
        ("data.yaml", "names: [汽车]"),
        ("a.csv", "a.jpg,1,2,3,4,汽车"),
    ],
)
def test_a_file_in_an_undeclared_encoding_is_to_be_saved_as_utf8(tmp_path, name, text):
    (write(tmp_path, {}) / name).write_bytes(text.encode("gbk"))
    with pytest.raises(UserError, match=f"{name}.*ave it as UTF-8") as raised:
        read_dataset(tmp_path)
    assert "codec" not in str(raised.value)
