"""Telling which framework a file is from, and making our model of it."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.description import Description
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import PUBLISHED, ImportHints
from deploy_rcnn.importers import from_detectron2, from_mmdetection, from_torchvision
from deploy_rcnn.importers.coco import COCO_CLASSES, COCO_IDS
from deploy_rcnn.importers.unpickling import as_tensor, load_file
from deploy_rcnn.importers.weights import Foreign, convert
from deploy_rcnn.model.faster_rcnn import FasterRCNN, expected_state

log = logging.getLogger(__name__)

ALWAYS = {"classes", "boxes_only", "min_size", "max_size"}
READERS = {  # by how the names of the RPN's tensors start, with the further hints that each has a use for
    from_torchvision.MARK: (from_torchvision.read_torchvision, {"variant", "anchor_sizes", "anchor_ratios"}),
    from_detectron2.MARK: (from_detectron2.read_detectron2, {"config"}),
    from_mmdetection.MARK: (from_mmdetection.read_mmdetection, {"config", "variant"}),
}
MAIN_KEYS = ("state_dict", "model", "model_state_dict")  # these win over a second copy, such as a moving average
MAX_DEPTH = 3


def read_foreign(source: Path | torch.nn.Module, hints: ImportHints) -> Foreign:
    """`source` is a file, one of the published names, or a live torchvision model."""
    name = "The model" if isinstance(source, torch.nn.Module) else source
    try:
        foreign, useful = _read(source, hints) if isinstance(source, Path) else _read_whole(name, source, hints)
        resize = foreign.config.resize
        resize = replace(
            resize, short_side=hints.min_size or resize.short_side, long_side=hints.max_size or resize.long_side
        )
        plain = msgspec.to_builtins(replace(foreign.config, resize=resize))
        config = msgspec.convert(plain, ModelConfig)  # which checks the types
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{name} or its config has a value of the wrong kind: {error!r}.") from error
    if useless := sorted(hints.given() - ALWAYS - useful):
        raise UserError(f"{name} is from {foreign.framework}, and --{useless[0].replace('_', '-')} has no use with it.")
    return replace(foreign, config=config)


def _read_whole(name: Any, model: Any, hints: ImportHints) -> tuple[Foreign, set[str]]:
    return from_torchvision.read_whole_model(name, model, hints), set()


def _read(path: Path, hints: ImportHints) -> tuple[Foreign, set[str]]:
    if str(path) in PUBLISHED and not path.is_file():
        path = _download(str(path))
    content = load_file(path)
    found = dict(_models_in(content))
    if not found:
        raise UserError(f"{path} holds no Faster R-CNN of deploy-rcnn, torchvision, detectron2 or MMDetection.")
    main = [keys for keys in found if keys and keys[-1] in MAIN_KEYS] or list(found)
    if len(main) > 1:
        raise UserError(
            f"{path} holds several models, under {' and '.join('.'.join(k) for k in main)}. Save one alone."
        )
    others = [f"the second model under '{'.'.join(keys)}' is left out" for keys in found if keys != main[0]]
    if hasattr(found[main[0]], "_modules"):
        foreign, useful = _read_whole(path, found[main[0]], hints)
    else:
        mark, tensors = _without_prefix(path, found[main[0]])
        read, useful = READERS[mark]
        foreign = read(path, tensors, content, hints)
    return replace(foreign, remarks=others + foreign.remarks), useful


def _download(name: str) -> Path:
    url = from_torchvision.published_weights(name).url
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    try:
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot download {url} ({error}). Get it another way, and give its path.") from error
    return path


def _models_in(content: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each state dict or pickled model, with the keys that lead to it."""
    if not isinstance(content, dict) or len(keys) > MAX_DEPTH:
        return
    names = (
        name
        for name, value in content.items()
        if any(mark in str(name) for mark in READERS) and as_tensor(value) is not None
    )
    if any(names) or (hasattr(content, "_modules") and from_torchvision.detectors_in(content)):
        yield keys, content
    else:
        for key, value in content.items():
            yield from _models_in(value, (*keys, str(key)))


def _without_prefix(path: Path, state: dict[str, Any]) -> tuple[str, dict[str, Tensor]]:
    """The framework's mark, and the tensors without what DistributedDataParallel, torch.compile or Lightning added."""
    tensors = {
        name.replace("_orig_mod.", ""): x for name, value in state.items() if (x := as_tensor(value)) is not None
    }
    starts = {(mark, name.partition(mark)[0]) for name in tensors for mark in READERS if mark in name}
    if len(starts) > 1:
        prefixes = " and ".join(sorted(f"'{prefix}'" for _, prefix in starts))
        raise UserError(f"{path} holds several models, under the prefixes {prefixes}. Save one alone.")
    mark, prefix = starts.pop()
    return mark, {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def _describe(foreign: Foreign, hints: ImportHints) -> Description:
    """The model's description; and a remark on all that the file did not say."""
    source = foreign.weights.source
    count = len(foreign.weights["box_head.logits.bias"]) - 1
    classes = hints.classes or foreign.classes
    remarks = list(foreign.remarks)
    if classes is None:
        first = int(foreign.background_first)
        classes = tuple(str(first + number) for number in range(count))
        remarks.append(f"the {count} classes are named by their numbers, from {first} (see --classes)")
    if len(classes) != count:
        raise UserError(
            f"{source} has {count} classes, and {'--classes' if hints.classes else 'the file'} names {len(classes)}. "
            "Name them all with --classes, in order, with no background."
        )
    log.info("%s is from %s%s.", source, foreign.framework, "".join(f"; {remark}" for remark in remarks))
    on_coco = tuple(name.replace("_", " ") for name in classes) == COCO_CLASSES
    ids = tuple(COCO_IDS.values() if on_coco else range(1, count + 1))
    return Description(foreign.config, tuple(map(str, classes)), ids, imported_from=foreign.framework)


def import_model(source: Path | torch.nn.Module, hints: ImportHints) -> FasterRCNN:
    return as_our_model(read_foreign(source, hints), hints)


def as_our_model(foreign: Foreign, hints: ImportHints) -> FasterRCNN:
    count = len(foreign.weights["box_head.logits.bias"]) - 1
    expected = expected_state(Description.numbered(foreign.config, count))
    state = convert(foreign, expected)  # before any remark, so that a bad file gets one message
    model = FasterRCNN(_describe(foreign, hints))
    model.load_state_dict(state)
    return model.eval()
