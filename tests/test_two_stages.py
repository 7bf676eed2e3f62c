import numpy as np
import pytest

from deploy_rcnn import Detector, FastRCNN, ProposalGenerator, UserError
from deploy_rcnn.data.shapes import SHAPES, draw_shapes
from tests.support.pictures import assert_same, picture


def test_the_two_stages_in_turn_are_the_detector(trained):
    proposals = ProposalGenerator(trained.checkpoint)(picture())
    assert (len(proposals), set(proposals.names)) == (50, {"object"})
    assert 1 >= proposals.scores[0] > 0.9 > proposals.scores[-1] > 0
    assert_same(Detector(trained.checkpoint)(picture()), FastRCNN(trained.checkpoint)(picture(), proposals.boxes))


def test_the_box_head_names_the_boxes_that_it_is_given(trained):
    image, drawn = draw_shapes(np.random.default_rng(5), (600, 800))
    head = FastRCNN(trained.checkpoint)
    for label, box in drawn:
        assert head(image, [box]).names[0] == SHAPES[label]
    assert len(head(image, [])) == 0
    with pytest.raises(UserError, match="x1 <= x2"):
        head(image, [[9, 0, 1, 5]])
