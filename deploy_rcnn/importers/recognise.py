"""Telling which framework a model is from, and making our model of it: exactly, or not at all."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.description import Description
from deploy_rcnn.errors import UserError
from deploy_rcnn.import_hints import PUBLISHED, ImportHints
from deploy_rcnn.importers import from_detectron2, from_mmdetection, from_torchvision
from deploy_rcnn.importers.coco import COCO_CLASSES, COCO_IDS
from deploy_rcnn.importers.live import LiveModel
from deploy_rcnn.importers.module_diff import Difference, differences, remembered_levels
from deploy_rcnn.importers.module_tree import class_name
from deploy_rcnn.importers.torchvision_backend import stock_model
from deploy_rcnn.importers.unpickling import load_file
from deploy_rcnn.importers.weight_sets import WeightSet, choose, sets_in
from deploy_rcnn.importers.weights import BOOKKEEPING, Foreign, convert, listed
from deploy_rcnn.model.faster_rcnn import FasterRCNN, expected_state
from deploy_rcnn.model.openmp import cpu_threads
from deploy_rcnn.model.seeding import OwnGenerator

log = logging.getLogger(__name__)

ALWAYS = {"classes", "boxes_only", "min_size", "max_size", "weights"}
READERS = {  # by how the names of the RPN's tensors start, with the further hints that each has a use for
    from_torchvision.MARK: (from_torchvision.read_torchvision, from_torchvision.HINTS),
    from_detectron2.MARK: (from_detectron2.read_detectron2, {"config"}),
    from_mmdetection.MARK: (from_mmdetection.read_mmdetection, {"config", "variant"}),
}
NAMED_DIFFERENCES = 5


@dataclass(frozen=True)
class Imported:
    model: FasterRCNN
    foreign: Foreign
    live: LiveModel | None  # the user's own model, which `model` has been found to agree with


def import_model(source: Path | torch.nn.Module, hints: ImportHints) -> FasterRCNN:
    return run_import(source, hints).model


@cpu_threads()
def run_import(source: Path | torch.nn.Module, hints: ImportHints) -> Imported:
    """`source` is a file, one of the published names, or a live torchvision model."""
    is_live = not isinstance(source, Path)
    if isinstance(source, Path) and str(source) in PUBLISHED and not source.is_file():
        source = _download(str(source))
    name, content = (source, load_file(source)) if isinstance(source, Path) else ("The model", source)
    with _reading(name):
        if not (sets := list(sets_in(content, tuple(READERS)))):
            frameworks = "torchvision" if is_live else "deploy-rcnn, torchvision, detectron2 or MMDetection"
            raise UserError(f"{name} holds no Faster R-CNN of {frameworks}.")
        chosen, remarks = choose(name, sets, hints.weights)
        if hints.weights and chosen.module is not None:  # the detector is asked for, and not what is around it
            chosen = replace(chosen, module=chosen.detector, inner=())
        foreign = _read(name, content, chosen, hints)
        foreign.remarks[:0] = remarks
        count = len(foreign.weights["box_head.logits.bias"]) - 1
        own_code = [] if chosen.module is None else _check_modules(foreign, chosen, is_live)
        state = convert(foreign, expected_state(Description.numbered(foreign.config, count)))
    with OwnGenerator():
        model = FasterRCNN(_describe(foreign, hints)).eval()
    model.load_state_dict(state)
    live = LiveModel(*chosen.wrapper, own_code, hints) if is_live else None
    if live:
        live.check(model)
    if own_code:
        foreign.remarks.append(
            f"its own code ({'; '.join(own_code)}) changes nothing on drawn pictures, and is left out"
        )
    # Last, so that a refusal is the only message. Python shows a warning with no logging set up.
    said = "".join(f"; {remark}" for remark in foreign.remarks)
    log.log(logging.WARNING if said else logging.INFO, "%s is from %s%s.", name, foreign.framework, said)
    return Imported(model, foreign, live)


@contextmanager
def _reading(name: Any) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{name} or its config has a value of the wrong kind: {error!r}.") from error


def _read(name: Any, content: Any, chosen: WeightSet, hints: ImportHints) -> Foreign:
    if chosen.module is not None:
        foreign, useful = from_torchvision.read_whole_model(name, chosen.detector, hints), set[str]()
    else:
        read, useful = READERS[chosen.mark]
        foreign = read(name, chosen.tensors, content, hints)
        if outside := {x for x in chosen.outside if not BOOKKEEPING.fullmatch(x)}:
            if not hints.weights:  # a wrapper's own tensors may take part in what it finds
                raise UserError(
                    f"{name} has tensors outside its detector: {listed(outside)}. If they play no part in what it "
                    f"finds, --weights {chosen.name} takes the detector alone."
                )
            foreign.remarks.append(f"tensors outside the detector are left out: {listed(outside)}")
    if bookkeeping := list(filter(BOOKKEEPING.fullmatch, foreign.weights.tensors | chosen.outside)):
        foreign.remarks.append(f"bookkeeping tensors are passed over: {listed(bookkeeping, 3)}")
    if useless := sorted(hints.given() - ALWAYS - useful):
        kind = f"from {foreign.framework}" if chosen.module is None else "a whole model, with its own settings"
        raise UserError(f"{name} is {kind}, and --{useless[0].replace('_', '-')} has no use with it.")
    plain = msgspec.to_builtins(replace(foreign.config, resize=hints.resized(foreign.config.resize)))
    return replace(foreign, config=msgspec.convert(plain, ModelConfig))  # which checks the types


def _check_modules(foreign: Foreign, chosen: WeightSet, is_live: bool) -> list[str]:
    """Refuse a whole model that is not the stock one. Returns a live model's own code, which running it will judge."""
    with torch.device("meta"):
        stock = stock_model(foreign)
    detector = chosen.detector
    found = [*differences(detector, stock), *remembered_levels(detector.roi_heads.box_roi_pool, foreign.config)]
    wrapper, path = chosen.wrapper
    if path:
        found.insert(0, Difference(f"the detector is wrapped in {class_name(wrapper)}", own_code=True))
    refused = [x for x in found if not (is_live and x.own_code)]
    if not refused:
        return [x.text for x in found][:NAMED_DIFFERENCES]
    named = "; ".join(x.text for x in refused[:NAMED_DIFFERENCES])
    more = f"; and {len(refused) - NAMED_DIFFERENCES} more" if len(refused) > NAMED_DIFFERENCES else ""
    remedy = "Only torchvision's own modules and settings are supported there."
    if all(x.own_code for x in refused):
        remedy = "A file's code is never run. Give the live model to workflows.export, which runs and compares it."
        remedy += f" Or --weights {chosen.name} takes the detector alone." if path else ""
    raise UserError(f"{foreign.weights.source} cannot be reproduced: {named}{more}. {remedy}")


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


def _describe(foreign: Foreign, hints: ImportHints) -> Description:
    source = foreign.weights.source
    count = len(foreign.weights["box_head.logits.bias"]) - 1
    classes = hints.classes or foreign.classes
    if classes is None:
        first = int(foreign.background_first)
        classes = tuple(str(first + number) for number in range(count))
        foreign.remarks.append(f"the {count} classes are named by their numbers, from {first} (see --classes)")
    if len(classes) != count:
        raise UserError(
            f"{source} has {count} classes, and {'--classes' if hints.classes else 'the file'} names {len(classes)}. "
            "Name them all with --classes, in order, with no background."
        )
    on_coco = tuple(name.replace("_", " ") for name in classes) == COCO_CLASSES
    ids = tuple(COCO_IDS.values() if on_coco else range(1, count + 1))
    return Description(foreign.config, tuple(map(str, classes)), ids, imported_from=foreign.framework)
