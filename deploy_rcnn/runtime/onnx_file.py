"""Reading one of our ONNX files."""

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
    return model, description_of(model, path)


def description_of(model: onnx.ModelProto, source: Path = Path("the model")) -> Description:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return parse_stored(metadata.get(METADATA_KEY), Description, source)


def describe(model: onnx.ModelProto, description: Description) -> None:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, metadata | {METADATA_KEY: description.to_json()})


def read_exported(path: Path) -> tuple[onnx.ModelProto, Description]:
    """The same, for a file that still has its detection nodes."""
    model, description = read_onnx(path)
    if all(node.op_type != contract.BATCHED_NMS for node in model.graph.node):
        raise UserError(f"{path} is already lowered. Give the file that `deploy-rcnn export` wrote.")
    return model, description
