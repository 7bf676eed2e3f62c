import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from deploy_rcnn import Detections, Detector, UserError
from tests.support.pictures import assert_same, picture


def one_box(name):
    return Detections(np.float32([[20, 40, 200, 90]]), np.float32([0.9]), np.int32([0]), (name,))


def test_they_draw_themselves_on_their_own_file_or_on_one_that_is_given(trained):
    found = Detector(trained.onnx)(trained.images[0])
    best = pickle.loads(pickle.dumps(found[found.scores == found.scores[0]]))
    x1, y1, x2, y2 = best.boxes[0].astype(int)
    changed = (np.asarray(best.draw()) != Image.open(trained.images[0])).any(2)
    assert changed[y2, x1:x2].all()
    assert not changed[y1 + 15 : y2 - 2, x1 + 2 : x2 - 2].any()
    assert best.draw(Image.open(trained.images[0])) == best.draw()
    with pytest.raises(UserError, match="give `draw` the image"):
        one_box("a").draw()


def test_a_notebook_gets_the_picture_and_names_as_text(trained):
    assert '<img src="data:image/jpeg;base64,' in Detector(trained.onnx)(trained.images[0])._repr_html_()
    assert "<td>&lt;b&gt;</td><td>0.900</td>" in one_box("<b>")._repr_html_()


@pytest.mark.parametrize("pair", [("é", "ñ"), ("ж", "ю"), ("λ", "ξ"), ("א", "ב")])
def test_letters_beyond_ascii_are_drawn_as_themselves(pair):
    first, second, unknown = (one_box(name).draw(picture()).tobytes() for name in (*pair, "\U0010fffd"))
    assert len({first, second, unknown}) == 3
    assert unknown == one_box("class 0").draw(picture()).tobytes()


def test_they_convert_to_supervision():
    supervision = pytest.importorskip("supervision")
    theirs = one_box("cat").to_supervision()
    assert (theirs.area.tolist(), theirs.class_id.tolist(), theirs["class_name"].tolist()) == ([9000], [0], ["cat"])
    assert supervision.BoxAnnotator().annotate(np.zeros((99, 250, 3), "u1"), theirs).any()
    assert one_box("cat")[:0].to_supervision().is_empty()


@pytest.mark.parametrize("kind", ["checkpoint", "onnx"])
def test_a_detector_takes_a_batch_serves_threads_and_closes(trained, kind):
    batch = np.stack([picture(seed=seed) for seed in range(8)])
    with Detector(getattr(trained, kind)) as detector, ThreadPoolExecutor(4) as pool:
        for pair in zip(detector(batch), pool.map(detector, batch), strict=True):
            assert_same(*pair)
        unread = detector.stream(batch)
    for late in (lambda: detector(batch[0]), lambda: next(unread)):
        with pytest.raises(UserError, match="is closed"):
            late()
