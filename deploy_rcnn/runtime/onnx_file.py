"""Reading one of our ONNX files."""

from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from deploy_rcnn import contract
from deploy_rcnn.description import METADATA_KEY, Description, parse_stored
from deploy_rcnn.errors import UserError, require_file


def read_onnx(path: Path) -> tuple[onnx.ModelProto, Description]:
    require_file(path)
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise UserError(f"{path} is not a whole ONNX file ({error}). Copy or export it again.") from error
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return model, parse_stored(metadata.get(METADATA_KEY), Description, path)


def is_lowered(model: onnx.ModelProto) -> bool:
    return all(node.op_type != contract.BATCHED_NMS for node in model.graph.node)


def expose(model: onnx.ModelProto, names: Iterable[str]) -> None:
    """Make inner tensors outputs too."""
    inner = {info.name: info for info in model.graph.value_info}
    model.graph.output.extend(inner[name] for name in names)
