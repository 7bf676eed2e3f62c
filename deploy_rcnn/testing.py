"""For your own test suite."""

from collections.abc import Sequence
from typing import Any

from deploy_rcnn.files import PathLike
from deploy_rcnn.model_files import ModelSource
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.workflows import parity


def assert_parity(
    reference: ModelSource,
    *candidates: ModelSource,
    data: PathLike | Sequence[ImageSource] | None = None,
    **options: Any,
) -> None:
    """Fail, naming the stage and the likely cause, unless every candidate finds what the reference finds.

    Finding nothing fails too, since it proves nothing. `options` are those of `workflows.parity`.
    """
    __tracebackhide__ = True
    if not candidates:
        raise TypeError("assert_parity needs a candidate")
    failures = [x for x in parity(reference, *candidates, data=data, **options).comparisons if x.verdict != "pass"]
    if failures:
        raise AssertionError(
            "\n".join(f"{x.verdict}: {x.candidate} against {x.reference}. {x.summary}" for x in failures)
        )
