"""What each precision may change. docs/parity.md gives the same."""

from dataclasses import dataclass

BORDERLINE_SHARE = 0.02


@dataclass(frozen=True)
class Tolerances:
    dense: float  # a dense stage's error
    crops: float
    # Below FP32, NMS picks other boxes here and there, so detections are judged by what is typical:
    box: float = 0.0  # the median error, as a share of the box's longer side
    score: float = 0.0  # the median error
    unpaired: float = 0.0  # the share with no partner
    margin: float = 0.0  # only those that score this far above the cut count


TOLERANCES = {  # from the finest precision to the coarsest
    "fp32": Tolerances(1e-4, 1e-3),
    "fp16": Tolerances(0.03, 2e-3, box=0.003, score=0.005, unpaired=0.05, margin=0.1),
    "bf16": Tolerances(0.2, 2e-2, box=0.02, score=0.03, unpaired=0.1, margin=0.25),
    "int8": Tolerances(0.5, 2e-2, box=0.06, score=0.08, unpaired=0.2, margin=0.25),
}


def coarser(*precisions: str) -> str:
    return max(precisions, key=list(TOLERANCES).index)
