"""Count what the plugin-free graph costs R50-FPN on photographs, by running its detection ops on ONNX Runtime.

    python -m tools.graph_counts model.safetensors PHOTOGRAPH...

In TensorRT each trip of a Loop is a wait for the host, and so is a Loop that ends before its first trip. The bytes are
those of adaptive ROIAlign on FP16 features, with nothing fused. `tools.op_inputs` makes a checkpoint to count with.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime

from deploy_rcnn import contract
from deploy_rcnn.engine.lowering import PLUGIN_FREE, lower
from deploy_rcnn.engine.op_models import one_node_model

VIEWS = {"Identity", "Loop", "Reshape", "Squeeze", "Unsqueeze"}  # which pass on tensors that other nodes made


class Counted(NamedTuple):
    outputs: list[np.ndarray]
    trips: int
    waits: int  # the trips, and one for each Loop that took none
    made_bytes: int  # of every node's outputs
    gathered_bytes: int  # of the Gather nodes' outputs alone


def run_counted(op_type: str, inputs: Sequence[np.ndarray], attributes: dict[str, Any]) -> Counted:
    """Run one op's plugin-free graph, and read the counts from the profile."""
    model, feeds = one_node_model(op_type, inputs, attributes)
    model = lower(model, PLUGIN_FREE)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_profiling = True
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        outputs = session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())

    runs: Counter[str] = Counter()
    made: Counter[str] = Counter()
    for event in events:
        if event["name"].endswith("_kernel_time"):
            runs[event["name"].removesuffix("_kernel_time")] += 1
            if event["args"]["op_name"] not in VIEWS:
                made[event["args"]["op_name"]] += int(event["args"]["output_size"])
    trips = [max(runs[node.name] for node in body.node) for body in _loop_bodies(model.graph)]
    return Counted(outputs, sum(trips), sum(max(count, 1) for count in trips), made.total(), made["Gather"])


def _loop_bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    for node in graph.node:
        if node.op_type == "Loop":
            yield node.attribute[0].g
            yield from _loop_bodies(node.attribute[0].g)


def main() -> None:
    from deploy_rcnn.model.checkpoint import load_checkpoint
    from tools.op_inputs import op_calls

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("photographs", type=Path, nargs="+")
    arguments = parser.parse_args()
    model = load_checkpoint(arguments.checkpoint)
    print("| photograph | trips: proposals | detections | adaptive ROIAlign | waits | MB made | MB gathered |")
    print("| --- " * 7 + "|")
    for photograph in arguments.photographs:
        _, proposals, crops, detections, *_ = op_calls(model, photograph)
        *features, boxes = crops.inputs
        halves = [level.astype(np.float16) for level in features]
        adaptive = run_counted(contract.ROI_ALIGN, [*halves, boxes], crops.attributes | {"sampling_ratio": 0})
        ops = [run_counted(*proposals), run_counted(*detections), adaptive]
        megabytes = (round(size / 1e6) for size in (adaptive.made_bytes, adaptive.gathered_bytes))
        row = [photograph.name, *(op.trips for op in ops), sum(op.waits for op in ops), *megabytes]
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
