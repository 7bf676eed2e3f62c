import pytest
from PIL import Image

from deploy_rcnn.data import read_dataset
from tests.data.test_formats import boxes_of, write
from tests.data.test_own_pictures import coco, voc

BOX = 'xtl="1" ytl="2" xbr="30" ybr="40"'
ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>"
TURNED = {"bbox": [50, 40, 100, 20], "attributes": {"occluded": False, "rotation": 90.0}}


def track(frames, more=""):
    boxes = "".join(f'<box frame="{frame}" outside="0" {BOX}/>' for frame in frames)
    return f'<track label="car" {more}>{boxes}<box frame="{frames[-1] + 1}" outside="1" {BOX}/></track>'


def video(tag, size, start=0, step=1, subset=""):
    more = f"<subset>{subset}</subset><frame_filter>{f'step={step}' if step > 1 else ''}</frame_filter>"
    return f"<{tag}><size>{size}</size><mode>interpolation</mode><start_frame>{start}</start_frame>{more}</{tag}>"


def frames_of(folder, meta, tracks, images):
    dataset = read_dataset(write(folder, {"a.xml": f"<annotations><meta>{meta}</meta>{tracks}</annotations>"}, images))
    assert not dataset.problems
    return {name: {int(x.image.stem[6:]): len(x.boxes) for x in own} for name, own in dataset.splits.items()}


def test_a_turned_box_in_coco_or_voc_gives_the_upright_box_round_it(tmp_path):
    document = coco("a.jpg", **TURNED | {"bbox": [50, 90, 100, 20], "segmentation": []})
    write(tmp_path, {"a.json": document}, [])
    Image.new("RGB", (200, 200)).save(tmp_path / "a.jpg")
    assert boxes_of(read_dataset(tmp_path)) == [[("cat", 90, 50, 110, 150)]]
    (tmp_path / "a.json").unlink()
    write(tmp_path, {"a.xml": voc(box=(50, 90, 150, 110)).replace("</object>", ROTATION)}, [])
    assert boxes_of(read_dataset(tmp_path)) == [[("cat", 90, 50, 110, 150)]]


def test_the_box_of_a_mask_is_not_turned_again(tmp_path):
    document = coco("a.jpg", **TURNED, segmentation={"counts": [0, 20000], "size": [100, 200]})
    assert boxes_of(read_dataset(write(tmp_path, {"a.json": document}))) == [[("cat", 50, 40, 150, 60)]]


def test_labels_that_give_no_box_are_no_classes(tmp_path):
    types = {"night": "tag", "car": "any", "lane": "polyline", "rain": "any", "bus": "rectangle"}
    labels = "".join(f"<label><name>{name}</name><type>{kind}</type></label>" for name, kind in types.items())
    image = f'<image name="a.jpg"><box label="car" {BOX}/><tag label="rain"/><tag label="car"/></image>'
    text = f"<annotations><meta><task><labels>{labels}</labels></task></meta>{image}</annotations>"
    dataset = read_dataset(write(tmp_path, {"a.xml": text}))
    assert (dataset.classes, dataset.category_ids, boxes_of(dataset)) == (
        ("car", "bus"),
        (2, 5),
        [[("car", 1, 2, 30, 40)]],
    )


@pytest.mark.parametrize(
    ("meta", "labelled", "on_disk", "expected"),
    [
        (video("task", 10), [2, 3, 4, 5], range(10), range(10)),
        (video("task", 4), [1], [0, 1, 3], [0, 1, 3]),  # a frame was deleted
        (video("task", 3, start=4, step=2), [6], range(12), [4, 6, 8]),
        (video("job", 3, start=5), [5], range(12), [5, 6, 7]),
    ],
)
def test_the_frames_of_a_video_with_no_object_are_background(tmp_path, meta, labelled, on_disk, expected):
    found = frames_of(tmp_path, meta, track(labelled), [f"images/frame_{n:06}.jpg" for n in on_disk])
    assert found == {"all": {n: int(n in labelled) for n in expected}}


def test_a_project_numbers_frames_on_through_each_subset(tmp_path):
    tasks = video("task", 2, subset="Train") + video("task", 2, 1, subset="Train") + video("task", 2, subset="Test")
    images = [f"images/Train/frame_{n:06}.jpg" for n in range(6)] + [f"images/Test/frame_{n:06}.jpg" for n in range(2)]
    tracks = track([3], 'subset="Train"') + track([0], 'subset="Test"')
    found = frames_of(tmp_path, f"<project><tasks>{tasks}</tasks></project>", tracks, images)
    assert found == {"train": {0: 0, 1: 0, 3: 1, 4: 0}, "test": {0: 1, 1: 0}}
