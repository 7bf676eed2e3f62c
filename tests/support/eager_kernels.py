"""The PTX of an op at the standard model's size, under any launch settings. Call it where Triton does not interpret."""

from deploy_rcnn.config import ModelConfig
from rcnn_plugins.plugin import Spec
from rcnn_plugins.tuning import trying


def compiled(op, capability, settings, dtype="fp16"):
    from rcnn_plugins import candidates, nms, proposals, roi_align
    from rcnn_plugins.ptx import compile_ptx

    config, results = ModelConfig(), []

    def run(plugin, *inputs, **options):
        reverses = op.endswith("backward") and plugin.channel_last
        launch = plugin.plan(*inputs, **options, **{"backward": True} if reverses else {})
        if reverses:
            launch.outputs[0] = launch.outputs[0]._replace(dtype=dtype)
        results.append(compile_ptx(plugin, inputs, launch, capability))
        return launch.outputs

    boxes, sizes, count = Spec((1, 1000, 4), "fp32"), Spec((1, 2), "i32"), 268569
    with trying(**settings):
        if op == "proposals":
            dense = Spec((1, count), dtype), Spec((1, count, 4), dtype), Spec((count, 4), "fp32")
            proposals.select_proposals(run, *dense, Spec((6,), "i32"), sizes, top_k=1000, min_size=1e-3)
        elif op == "nms":
            inputs = Spec((1, 5, 1000, 4), "fp32"), Spec((1, 5, 1000), "fp32")
            nms.batched_nms(run, *inputs, iou_threshold=0.7, score_threshold=0.0, max_output=1000)
        elif op == "candidates":
            head = Spec((1, 1000, 81), dtype), Spec((1, 1000, 80, 4), dtype), boxes, Spec((1, 1), "i32"), sizes
            options = {"limit_shrinking": True, "score_threshold": 0.05, "min_size": 0.01}
            run(candidates.SCORE_AND_DECODE, *head, weights=config.delta_weights, **options)
        else:
            backward = op.endswith("backward")
            levels = [Spec((1, 256, 800 // s, 1344 // s), "fp32" if backward else dtype) for s in config.strides]
            options = {"strides": config.strides, "min_areas": config.level_areas, "crop_size": 7}
            roi_align.roi_align(run, *levels, boxes, **options, sampling_ratio=2, aligned=True)
    return results
