"""The main job on the plugins' compiled code: a model that is trained on photographs of blood cells passes `parity`."""

from functools import partial
from pathlib import Path

import onnx
import pytest
import torch
from torchvision.ops import box_iou

from deploy_rcnn import run_files, workflows
from deploy_rcnn.data import read_dataset
from deploy_rcnn.detector import open_backend
from deploy_rcnn.engine.lowering import PLUGINS, lower
from deploy_rcnn.precision.reduction import Reduction
from deploy_rcnn.validate.contenders import Contender
from deploy_rcnn.validate.parity import compare
from deploy_rcnn.workflows.training import learn_only
from tests.support.plugin_graph import PluginGraphBackend

pytestmark = pytest.mark.slow

PHOTOGRAPHS = 12
TRAINING = {"model": "tiny", "epochs": 4, "batch_size": 4, "short_side": 192, "long_side": 256, "proposals": 200}


@pytest.fixture(scope="module")
def cells(real_data, once):
    """The checkpoint, and its ONNX file."""

    def make(folder):
        learn_only(real_data / "bccd", folder, **TRAINING, seed=0, device="cpu", precision="fp32")
        return folder / run_files.BEST, workflows.export(folder / run_files.BEST, folder / "model.onnx")

    return once("cells", make)


def labelled_cells_found(sample, outcome):
    """The cells that a confident detection of the same class overlaps by half."""
    found = outcome.candidate[outcome.candidate.scores > 0.3]
    overlaps = box_iou(torch.tensor(outcome.case.image.to_network(sample.boxes)), torch.tensor(found.boxes)).numpy()
    return ((overlaps >= 0.5) & (sample.labels[:, None] == found.labels)).any(1).sum()


@pytest.mark.parametrize(("precision", "capability"), [("fp32", 75), ("fp16", 90)])
def test_the_compiled_plugins_find_the_checkpoints_cells(real_data, cells, compiling_tensorrt, precision, capability):
    checkpoint, exported = cells
    lowered = lower(Reduction(onnx.load(exported), None, for_tensorrt=True).to(precision), PLUGINS, capability)
    reference = Contender(checkpoint, partial(open_backend, checkpoint, "cpu"))
    candidate = Contender(Path("plugin graph"), partial(PluginGraphBackend, compiling_tensorrt, lowered))
    launches = candidate.backend().graph.launches
    samples, outcomes = read_dataset(real_data / "bccd").splits["test"][:PHOTOGRAPHS], []

    result = compare(reference, candidate, [x.image for x in samples], read_stages=True, watch=outcomes.append)

    assert (result.verdict, result.precision, result.images) == ("pass", precision, PHOTOGRAPHS), result.summary
    assert result.stages
    assert all(stage.agrees for stage in result.stages), result.stages
    labelled = sum(len(sample.boxes) for sample in samples)
    assert result.agreeing > labelled > 100
    assert sum(map(labelled_cells_found, samples, outcomes)) > labelled / 2
    assert [name for name, _ in launches] == [node.op_type for node in lowered.graph.node if node.domain] * PHOTOGRAPHS
