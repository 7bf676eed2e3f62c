"""Reading the values out of an MMDetection config, which is Python, without running it."""

import ast
import os
from typing import Any

from deploy_rcnn.errors import UserError
from deploy_rcnn.text_files import require_few_values


def read_python_config(text: str | bytes, source: str | os.PathLike) -> dict[str, Any]:
    """Its top-level assignments. A value that only running it could tell becomes the error to raise if it is needed."""
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"The config in {source} is not readable Python ({error}). Give one with --config.") from error
    values: dict[str, Any] = {}

    def refusal(node: Any) -> UserError:
        return UserError(
            f"Line {node.lineno} of the config in {source} needs Python to run, and configs are never run. "
            "Give --config the flat copy that MMDetection saves in its work folder."
        )

    def value_of(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(k.arg for k in keywords):
                return {keyword.arg: value_of(keyword.value) for keyword in keywords}
            case ast.List(elts=items) | ast.Tuple(elts=items):
                listed = [value_of(item) for item in items]
                return next((item for item in listed if isinstance(item, UserError)), listed)
            case ast.Name(id=name) if name in values:
                return values[name]
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            return refusal(node)

    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name != "_base_":
                values[name] = value_of(value)
            case ast.Expr(value=ast.Constant()) | ast.Import() | ast.ImportFrom():
                pass
            case _:  # it inherits from other files, or may change what was assigned
                raise refusal(statement)
    require_few_values(values, source)
    return values
