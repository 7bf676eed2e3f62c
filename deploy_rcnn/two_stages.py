"""The two stages of a checkpoint, each on its own. Both need PyTorch."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from deploy_rcnn import contract
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model.backend import find_device
from deploy_rcnn.model.fp32 import without_tf32
from deploy_rcnn.model.rpn import Proposals
from deploy_rcnn.model_files import ModelSource, check_hints, load_model
from deploy_rcnn.ops import kernels
from deploy_rcnn.preprocess import ImageSource, Prepared, pad_batch, prepare
from deploy_rcnn.runtime.pipeline import unpack


class _Stage:
    def __init__(self, model: ModelSource, device: str | None = None, hints: ImportHints = NO_HINTS) -> None:
        check_hints(hints, model)
        self._device = find_device(device)
        self._model = load_model(model, hints).to(self._device)

    def _features(self, source: ImageSource) -> tuple[Prepared, list[torch.Tensor], torch.Tensor]:
        image = prepare(source, self._model.description.config.resize)
        pixels, sizes = (torch.as_tensor(x, device=self._device) for x in pad_batch([image.pixels], image.input_size))
        return image, self._model.features(pixels, sizes), sizes


class ProposalGenerator(_Stage):
    """The region proposal network: boxes that may hold an object of any class, scored by their objectness."""

    @torch.no_grad()
    @without_tf32()
    def __call__(self, source: ImageSource) -> Detections:
        image, pyramid, sizes = self._features(source)
        found = self._model.rpn(pyramid, image.input_size, sizes).proposals
        boxes, scores = (x[found.real].cpu().numpy() for x in (found.boxes, found.logits.sigmoid()))
        labels, value_range = np.zeros(len(scores), np.int32), self._model.description.config.resize.value_range
        return Detections(image.to_original(boxes), scores, labels, ("object",), value_range=value_range)


class FastRCNN(_Stage):
    """The box head, on proposals from anywhere."""

    @torch.no_grad()
    @without_tf32()
    def __call__(self, source: ImageSource, proposals: ArrayLike) -> Detections:
        """`proposals` is [N, 4]: x1, y1, x2, y2 in the image's own pixels."""
        given = np.asarray(proposals, np.float64) if np.size(proposals) else np.zeros((0, 4))
        if given.shape[1:] != (4,) or not np.isfinite(given).all() or (given[:, 2:] < given[:, :2]).any():
            raise UserError("Proposals are an [N, 4] array of finite x1, y1, x2, y2, with x1 <= x2 and y1 <= y2.")
        image, pyramid, sizes = self._features(source)
        step = 256 if kernels.run_on(self._device) else 1  # kernels are compiled for a number of rows
        boxes = torch.zeros(1, step * max(1, math.ceil(len(given) / step)), 4)
        boxes[0, : len(given)] = torch.from_numpy(image.to_network(given))
        rows = Proposals(sizes.new_tensor([[len(given)]]), boxes.to(self._device))
        outputs = self._model.box_head.detect(self._model.box_head(pyramid, rows.boxes), rows, sizes)
        arrays = {name: x.cpu().numpy() for name, x in zip(contract.OUTPUTS, outputs, strict=True)}
        (found,) = unpack(arrays, self._model.description.classes)
        value_range = self._model.description.config.resize.value_range
        return replace(found, boxes=image.to_original(found.boxes), value_range=value_range)
