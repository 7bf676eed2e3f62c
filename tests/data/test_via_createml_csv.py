import json
import math

import pytest

from deploy_rcnn.data import NoAnnotations, read_dataset
from deploy_rcnn.errors import UserError
from tests.data import test_formats
from tests.data.test_formats import WAYS, boxes_of, write

RECT = {"name": "rect", "x": 20, "y": 10, "width": 40, "height": 40}
POLYGON = {"name": "polygon", "all_points_x": [100, 180, 140], "all_points_y": [20, 50, 90]}
REGIONS = [
    {"shape_attributes": RECT, "region_attributes": {"food": "gâteau", "note": ""}},
    {"shape_attributes": POLYGON, "region_attributes": {"food": {"dog": True, "cat": False}}},
]
CENTRES = [
    {"label": "gâteau", "coordinates": {"x": 40, "y": 30, "width": 40, "height": 40}},
    {"label": "dog", "coordinates": {"x": 140, "y": 55, "width": 80, "height": 70}},
]
TENSORFLOW = "filename,width,height,class,xmin,ymin,xmax,ymax\n\n"
TENSORFLOW += "a.jpg,200,100,gâteau,20,10,60,50\na.jpg,200,100,dog,100,20,180,90\n"


def via(regions, size=9):
    return {f"a.jpg{size}": {"filename": "a.jpg", "size": size, "regions": regions, "file_attributes": {}}}


def via_csv(regions):
    cells = [['"{}"'.format(json.dumps(x).replace('"', '""')) for x in region.values()] for region in regions]
    rows = "".join(f'a.jpg,9,"{{}}",2,{n},{shape},{attributes}\n' for n, (shape, attributes) in enumerate(cells))
    return (
        f"#filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes\n{rows}"
    )


# As in `test_formats`, each holds a gâteau at [20, 10, 60, 50] and a dog at [100, 20, 180, 90].
FORMATS = {
    "VIA 1": {"via_region_data.json": via(dict(enumerate(REGIONS)))},
    "VIA 2": {"via_export_json.json": via(REGIONS)},
    "VIA project": {"via.json": {"_via_settings": {}, "_via_img_metadata": via(REGIONS)}},
    "VIA CSV": {"via.csv": via_csv(REGIONS)},
    "Create ML": {"_annotations.createml.json": [{"image": "a.jpg", "annotations": CENTRES}]},
    "Create ML of Apple's manual": {"annotations.json": [{"imagefilename": "a.jpg", "annotation": CENTRES}]},
    "Create ML of labelImg": {"a.json": [{"image": "a.jpg", "annotations": CENTRES}], "classes.txt": "dog\n"},
    "CSV of TensorFlow": {"_annotations.csv": TENSORFLOW},
    "CSV of a spreadsheet": {"labels.csv": "My labels\n" + TENSORFLOW.replace(",", ";").replace("class", "Class")},
    "CSV of RetinaNet": {"_annotations.csv": "a.jpg,20,10,60,50,gâteau\na.jpg,100,20,180,90,dog\n"},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", FORMATS)
def test_each_is_recognised_as_users_save_it(tmp_path, kind, way):
    dataset = read_dataset(write(tmp_path, FORMATS[kind], way=WAYS[way]))
    assert (dataset.classes, dataset.problems, kind.startswith(dataset.format)) == (("dog", "gâteau"), [], True)
    assert boxes_of(dataset) == [[("gâteau", 20, 10, 60, 50), ("dog", 100, 20, 180, 90)]]


@pytest.mark.parametrize("kind", ["VIA 2", "VIA CSV", "Create ML", "CSV of TensorFlow", "CSV of RetinaNet"])
def test_a_damaged_file_gives_our_error_or_sound_boxes(tmp_path, kind, monkeypatch):
    monkeypatch.setitem(test_formats.FORMATS, kind, FORMATS[kind])
    test_formats.test_a_damaged_file_gives_our_error_or_sound_boxes(tmp_path, kind)


def test_via_turns_ellipses_by_radians_and_has_one_class_where_it_names_none(tmp_path):
    shapes = [
        {"name": "circle", "cx": 50, "cy": 50, "r": 10},
        {"name": "ellipse", "cx": 50, "cy": 50, "rx": 20, "ry": 5, "theta": math.pi / 2},
        {"name": "point", "cx": 1, "cy": 1},
    ]
    dataset = read_dataset(write(tmp_path, {"via.json": via([{"shape_attributes": shape} for shape in shapes])}))
    assert boxes_of(dataset) == [[("object", 40, 40, 60, 60), ("object", 45, 30, 55, 70)]]
    assert "(point) give no box" in dataset.problems[0]


def test_the_class_attribute_of_via_is_never_guessed(tmp_path):
    def classes(**attributes):
        regions = [{"shape_attributes": RECT, "region_attributes": attributes}]
        return read_dataset(write(tmp_path, {"via.json": via(regions)})).classes

    assert classes(name="Tom", Class="cat", pose="left") == classes(type="cat", pose="left") == ("cat",)
    with pytest.raises(UserError, match="attributes animal, pose, and any could be the class"):
        classes(animal="cat", pose="left")
    regions = [{"shape_attributes": RECT, "region_attributes": {name: ""}} for name in ("cat", "dog")]
    with pytest.raises(UserError, match=r"differ in their attributes \(cat, dog\)"):
        read_dataset(write(tmp_path, {"via.json": via(regions)}))


def test_via_tells_files_of_one_name_apart_by_their_size(tmp_path):
    size = (write(tmp_path, {}) / "images/a.jpg").stat().st_size
    dataset = read_dataset(write(tmp_path, {"via.json": via(REGIONS[1:], size + 1) | via(REGIONS[:1], size)}))
    assert (boxes_of(dataset), len(dataset.problems)) == ([[("gâteau", 20, 10, 60, 50)]], 1)


def test_roboflows_folders_are_splits_and_an_empty_row_is_background(tmp_path):
    files = {"train/_annotations.csv": "a.jpg,1,2,3,4,cat\nb.jpg,,,,,\n", "valid/_annotations.csv": TENSORFLOW}
    splits = read_dataset(write(tmp_path, files, ["train/a.jpg", "train/b.jpg", "valid/a.jpg"])).splits
    assert {name: [len(x.boxes) for x in own] for name, own in splits.items()} == {"train": [1, 0], "val": [2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TENSORFLOW + "a.jpg,200,100,dog,1,2,3", "line 5"),
        ("a.jpg,1,2,3,4,cat\na.jpg,1,2,3,,cat", "line 2"),
        ("a.jpg,0.1,0.2,0.5,0.9,cat", "in shares"),
    ],
)
def test_a_row_that_is_no_box_in_pixels_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write(tmp_path, {"a.csv": text}))


@pytest.mark.parametrize(
    "text",
    [
        "image,x,y,w,h,label\na.jpg,20,10,40,40,cat\n",
        "filename,class,xmin,ymin,xmax,ymax,score\na.jpg,cat,20,10,60,50,0.9\n",
        "café;12\n",
    ],
)
def test_other_tables_are_not_taken_for_annotations(tmp_path, text):
    (write(tmp_path, {}) / "a.csv").write_text(text, "latin-1")
    with pytest.raises(NoAnnotations):
        read_dataset(tmp_path)


def test_balloon(real_data):
    dataset = read_dataset(real_data / "balloon")
    counts = {name: (len(own), sum(len(x.boxes) for x in own)) for name, own in dataset.splits.items()}
    assert (dataset.format, counts) == ("VIA", {"train": (61, 255), "val": (13, 50)})
