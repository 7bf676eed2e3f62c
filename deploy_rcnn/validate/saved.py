"""A reference's inputs and outputs in one file, for a machine that cannot run the reference.

The file is a NumPy archive. It holds the resized pixels, so the two machines' image decoders need not agree.
"""

import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.config import Size
from deploy_rcnn.description import FORMAT_VERSION, Description, parse_stored
from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.files import sha256, write_files
from deploy_rcnn.folders import spread
from deploy_rcnn.preprocess import ImageSource, Prepared
from deploy_rcnn.progress import Progress, tracked
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.pipeline import infer
from deploy_rcnn.validate.comparison import Comparison
from deploy_rcnn.validate.contenders import Case, Contender, shared_cases, shared_input
from deploy_rcnn.validate.parity import Watcher, compare_cases
from deploy_rcnn.validate.stages import class_scores

SUFFIX, MAX_IMAGES = ".npz", 64
# Enough to prove a close call. The dense stages would take a hundred megabytes an image.
KEPT = (*contract.OUTPUTS, contract.PROPOSAL_COUNT, contract.PROPOSALS, contract.CLASS_LOGITS, contract.BOX_DELTAS)


@dataclass(frozen=True)
class _Image:
    name: str
    key: str  # the hash of its pixels, under which they and its outputs are stored
    original_size: Size
    input_sizes: list[Size]  # it was run at each, since padding moves results


@dataclass(frozen=True)
class _Index:
    model: Description
    images: list[_Image]
    format_version: int = FORMAT_VERSION


def _key(pixels: np.ndarray) -> str:
    return sha256(pixels.tobytes() + repr(pixels.shape).encode())[:24]


def _entry(key: str, input_size: Sequence[int], tensor: str) -> str:
    return f"{key} {input_size[0]}x{input_size[1]} {tensor}"


def save_reference(
    path: Path, reference: Contender, like: Contender, images: Sequence[ImageSource], progress: Progress
) -> int:
    """Run `reference` at each size that `like`, or an engine with the default sizes, may take. Gives the count."""
    some = spread(images, MAX_IMAGES)
    arrays: dict[str, np.ndarray] = {}
    listed = []
    with closing(reference), closing(like):
        backend = reference.backend(stages=True)
        resize, _ = shared_input(reference, like)
        description = replace(backend.description, config=replace(backend.description.config, resize=resize))
        for case in tracked(shared_cases(reference, like, some), len(some), "Saving", progress):
            pixels = case.image.pixels
            key = _key(case.image.pixels)
            usual = [description.usual_size] if description.usual_size and not resize.fixed else []
            sizes = {case.image.input_size, *(backend.input_sizes or (*usual, *resize.covering_sizes))}
            holding = sorted(size for size in sizes if size[0] >= pixels.shape[0] and size[1] >= pixels.shape[1])
            for size in holding:
                outputs = infer(backend, [replace(case.image, input_size=size)])
                if outputs[contract.BOX_DELTAS].shape[2] > 8:  # with many classes, nearly all are of no use
                    scores = class_scores(outputs[contract.CLASS_LOGITS])
                    outputs[contract.BOX_DELTAS][scores < description.config.score_threshold / 2] = 0
                arrays |= {_entry(key, size, name): outputs[name] for name in KEPT}
            arrays[key] = pixels
            label = os.fsencode(case.name).decode(errors="backslashreplace")  # JSON is UTF-8; a file's name may not be
            listed.append(_Image(label, key, case.image.original_size, holding))
    index = np.frombuffer(msgspec.json.encode(_Index(description, listed)), np.uint8)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, index=index, **arrays)  # type: ignore[arg-type]
    write_files({path: buffer.getvalue()})
    return len(listed)


class _Saved(Backend):
    def __init__(self, path: Path) -> None:
        require_file(path)
        self._path = path
        self.index = parse_stored(self.read("index").tobytes(), _Index, path)
        super().__init__(self.index.model, stages=False)

    def read(self, name: str) -> np.ndarray:
        try:
            with zipfile.ZipFile(self._path) as archive, archive.open(f"{name}.npy") as file:
                return np.lib.format.read_array(file)
        except Exception as error:  # on a damaged archive, zipfile, zlib and NumPy raise nearly every kind
            raise UserError(f"{self._path} is not a whole file from `parity --save` ({error}).") from error

    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        height, width = image_sizes[0]
        key = _key(images[0, :height, :width])
        return {name: self.read(_entry(key, images.shape[1:3], name)) for name in KEPT}

    def close(self) -> None:
        """Nothing is held open."""


def compare_saved(
    path: Path, candidate: Contender, read_stages: bool, progress: Progress, watch: Watcher | None
) -> Comparison:
    saved = _Saved(path)

    def cases() -> Iterator[Case]:
        backend = candidate.backend()
        for image in saved.index.images:
            sizes = [size for size in image.input_sizes if size in (backend.input_sizes or image.input_sizes)]
            if not sizes or backend.description.config.resize != saved.description.config.resize:
                raise UserError(
                    f"{candidate.path} resizes or pads in a way that {path} was not saved for. Save it again, with "
                    "an ONNX file of that size as a candidate."
                )
            size = min(sizes, key=lambda size: size[0] * size[1])
            yield Case(image.name, Prepared(saved.read(image.key), image.original_size, size))

    with closing(candidate):
        counted = tracked(cases(), len(saved.index.images), "Comparing", progress)
        reference = Contender(path, lambda _: saved, cheap_stages=False)
        return compare_cases(reference, candidate, counted, read_stages, progress, watch)
