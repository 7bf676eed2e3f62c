"""The detection ops alone, on the tensors that the standard model gives them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torchvision

from deploy_rcnn.model.backend import TorchBackend
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.ops.candidates import class_candidates
from deploy_rcnn.ops.nms import batched_nms
from deploy_rcnn.ops.proposals import select_proposals
from deploy_rcnn.ops.roi_align import roi_align
from rcnn_plugins import EMPTY
from rcnn_plugins.tuning import CANDIDATES, trying
from tools.gpu_check.setting import Row, Setting

NMS_PASSES = ("nms of proposals", "nms of classes")
WORTH_TAKING = 0.97  # of the time so far; less than that is noise


def op_calls(setting: Setting, model: FasterRCNN) -> dict[str, partial]:
    """Each op of one FP16 forward pass, with its arguments."""
    backend = TorchBackend(model, setting.device, precision="fp16")
    config = model.description.config
    images, sizes = setting.as_inputs(backend)
    pyramid, rpn, head, _ = backend.model(images, sizes)
    top_k, (count, boxes, _) = config.proposals_per_level, rpn.proposals
    select = partial(select_proposals, rpn.objectness, rpn.deltas, *rpn.anchors, sizes, top_k, config.min_proposal_size)
    decode = partial(class_candidates, head.logits, head.deltas, boxes, count, sizes, config)
    layout = {"strides": config.crop_strides, "min_areas": config.level_areas, "crop_size": config.crop_size}
    sampling = {"sampling_ratio": config.sampling_ratio, "aligned": config.aligned}

    def nms(inputs: Any, iou: float, score: float, most: int) -> partial:
        return partial(batched_nms, *inputs, iou_threshold=iou, score_threshold=score, max_output=most)

    return {
        "proposals": select,
        NMS_PASSES[0]: nms(select(), config.proposal_nms_iou, EMPTY, config.proposals),
        "roi_align": partial(roi_align, pyramid[: len(config.crop_strides)], boxes, **layout, **sampling),
        "candidates": decode,
        NMS_PASSES[1]: nms(decode(), config.nms_iou, config.score_threshold, config.max_detections),
    }


@torch.no_grad()
def ops(setting: Setting) -> Iterator[Row]:
    peer, model = setting.models()
    calls = op_calls(setting, model)
    ours = {name: setting.graph_milliseconds(call, 20) for name, call in calls.items()}
    together = setting.graph_milliseconds(lambda: [call() for call in calls.values()], 20)
    yield {"what": "all detection ops", "ms": together, "each": ours, **setting.judged("0.25 ms", together <= 0.25)}

    levels, boxes = calls["roi_align"].args
    times = []
    for layout in (torch.channels_last, torch.contiguous_format):
        features = {str(index): level.contiguous(memory_format=layout) for index, level in enumerate(levels)}
        crop = partial(peer.roi_heads.box_roi_pool, features, [boxes[0]], [setting.size])
        with torch.autocast(setting.device, torch.float16):
            times.append(setting.milliseconds(crop))
            error = (crop().permute(0, 2, 3, 1) - calls["roi_align"]()[0]).abs().max().item()
    yield setting.against("ROIAlign; MultiScaleRoIAlign", ours["roi_align"], min(times), 5, largest_difference=error)

    for name in NMS_PASSES:
        (boxes, scores), limits = calls[name].args, calls[name].keywords
        at = (scores > limits["score_threshold"]).nonzero(as_tuple=True)
        theirs = partial(torchvision.ops.batched_nms, boxes[at], scores[at], at[1], limits["iou_threshold"])
        kept = [calls[name]()[0].item(), len(theirs()[: limits["max_output"]])]
        yield setting.against(
            f"{name}; batched_nms", ours[name], setting.milliseconds(theirs), 5, candidates=len(at[0]), kept=kept
        )


@torch.no_grad()
def tuning(setting: Setting) -> Iterator[Row]:
    """One setting at a time, keeping each winner. `winners` belongs in `rcnn_plugins/tuning.py`."""
    calls = op_calls(setting, setting.models()[1])
    brief = replace(setting, seconds=setting.seconds / 10)
    winners: dict[str, int] = {}
    for op, choices in CANDIDATES.items():

        def run(op: str = op) -> list[Any]:
            results = [call() for name, call in calls.items() if name.startswith(op)]
            return [result[1] for result in results] if op == "candidates" else results  # it leaves boxes unwritten

        expected = run()
        best = brief.graph_milliseconds(run, 20)
        for name, values in choices.items():
            times = {values[0]: best}
            for value in values[1 : None if setting.on_gpu else 2]:
                with trying(**winners | {name: value}):
                    torch.testing.assert_close(run(), expected)
                    times[value] = brief.graph_milliseconds(run, 20)
                if times[value] < WORTH_TAKING * best:
                    best = times[value]
                    winners[name] = value
            yield {"setting": name, "ms": times}
    yield {"winners": winners if setting.on_gpu else {}}
