"""What each detection op of R50-FPN is given on a photograph, for the benchmarks that count the ops' work.

That work follows the clusters and the sizes of the boxes, so random weights will not do. Without a trained checkpoint,

    python -m tools.op_inputs ANNOTATIONS IMAGES model.safetensors

makes a stand-in in five minutes on one core: the ImageNet ResNet-50 and a random pyramid, both frozen, with an RPN and
a box head fitted to a few photographs.
"""

import argparse
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deploy_rcnn.config import ModelConfig, Resize
from deploy_rcnn.data import Dataset, read_dataset
from deploy_rcnn.description import Description
from deploy_rcnn.export.symbolic import OP_TYPES
from deploy_rcnn.model.checkpoint import save_checkpoint
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.preprocess import pad_batch, prepare
from deploy_rcnn.train.losses import head_losses, rpn_losses
from deploy_rcnn.train.sparse_rpn import rpn_at
from deploy_rcnn.train.targets import Truth, sample_anchors, sample_proposals

INPUT_SIZE = (800, 1344)
FITTED_PHOTOGRAPHS, STEPS, BOX_SAMPLES = 24, 360, 64


class OpCall(NamedTuple):
    """The arguments of `one_node_model`."""

    op_type: str
    inputs: list[np.ndarray]
    attributes: dict[str, Any]


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[OpCall] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for op, op_type in OP_TYPES.items():
            if function is op._opoverload:
                call = OpCall(op_type, [], {})
                for parameter, value in zip(function._schema.arguments, args, strict=True):
                    if "Tensor" in str(parameter.type):
                        call.inputs.extend(x.contiguous().numpy() for x in (value if type(value) is list else [value]))
                    else:
                        call.attributes[parameter.name] = float(value) if str(parameter.type) == "float" else value
                self.calls.append(call)
        return function(*args, **kwargs or {})


@torch.no_grad()
def op_calls(model: FasterRCNN, photograph: Path) -> list[OpCall]:
    """Proposal selection, the proposals' NMS, the crops and the detections' NMS, at `INPUT_SIZE`."""
    pixels = prepare(photograph, Resize(fixed=INPUT_SIZE)).pixels
    inputs = [torch.from_numpy(x) for x in pad_batch([pixels], INPUT_SIZE)]
    with _Recorder() as recorder:
        model(*inputs)
    return recorder.calls


class _Example(NamedTuple):
    pyramid: list[Tensor]
    input_size: tuple[int, int]
    image_sizes: Tensor
    truth: Truth


def stand_in_detector(dataset: Dataset) -> FasterRCNN:
    """Fitted to the dataset's first wide photographs."""
    random.seed(0)
    torch.manual_seed(0)
    config = ModelConfig()
    model = FasterRCNN(Description(config, dataset.classes, dataset.category_ids), pretrained=True).eval()
    with torch.no_grad():
        examples = list(_examples(model, dataset))
    rpn, head = model.rpn, model.box_head

    def rpn_loss(number: int) -> Tensor:
        pyramid, input_size, _, truth = examples[number]
        samples = sample_anchors(rpn.anchors(tuple(x.shape[2:] for x in pyramid), input_size).boxes, truth)
        return torch.add(*rpn_losses(*rpn_at(rpn, pyramid, samples.index), samples))

    def head_loss(number: int) -> Tensor:
        example = examples[number]
        samples = sample_proposals(proposals[number], example.truth, BOX_SAMPLES, len(dataset.classes))
        return torch.add(*head_losses(head(example.pyramid, samples.boxes), samples, config.delta_weights))

    _fit(rpn, rpn_loss, len(examples), rate=1e-3)
    with torch.no_grad():
        proposals = [rpn(x.pyramid, x.input_size, x.image_sizes).proposals for x in examples]
    _fit(head, head_loss, len(examples), rate=3e-4)
    return model


def _examples(model: FasterRCNN, dataset: Dataset) -> Iterator[_Example]:
    wide = [sample for sample in dataset.samples if sample.size[0] < sample.size[1]]
    for number, sample in enumerate(sorted(wide, key=lambda sample: sample.image.name)[:FITTED_PHOTOGRAPHS]):
        image = prepare(sample.image, model.description.config.resize)
        images, image_sizes = map(torch.from_numpy, pad_batch([image.pixels], image.input_size))
        maps = model.backbone(model.normalise(images, image_sizes))
        if number == 0:  # every stage gets the same weight in the pyramid, whose output layers pass it on
            for name, layer in model.pyramid.named_modules():
                if isinstance(layer, nn.Conv2d) and name.startswith("outputs"):
                    nn.init.dirac_(layer.weight)
                elif isinstance(layer, nn.Conv2d):
                    layer.weight /= 2 * layer(maps[int(name[-1])]).std()
        truth = Truth(torch.from_numpy(image.to_network(sample.boxes))[None], torch.from_numpy(sample.labels)[None])
        yield _Example(model.pyramid(maps), image.input_size, image_sizes, truth)


def _fit(part: nn.Module, loss: Callable[[int], Tensor], examples: int, rate: float) -> None:
    optimiser = torch.optim.AdamW(part.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, STEPS, pct_start=0.1)
    for number in random.choices(range(examples), k=STEPS):
        optimiser.zero_grad()
        loss(number).backward()
        optimiser.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("annotations", "images", "checkpoint"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    save_checkpoint(stand_in_detector(read_dataset(arguments.annotations, arguments.images)), arguments.checkpoint)


if __name__ == "__main__":
    main()
