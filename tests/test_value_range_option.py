from pathlib import Path

import onnx
import pytest

from deploy_rcnn.runtime.onnx_file import description_of

FIRST_RELEASE = Path(__file__).with_name("stored") / "0.1.0" / "model.safetensors"


@pytest.mark.slow
def test_export_stores_a_value_range_in_a_version_that_older_releases_refuse(tmp_path, command):
    assert command("export", FIRST_RELEASE, "-o", tmp_path / "m.onnx", "--value-range", "-20,120.5").status == 0
    stored = description_of(model := onnx.load(tmp_path / "m.onnx"))
    assert stored.config.resize.value_range == (-20, 120.5)
    assert any('"format_version":2' in entry.value for entry in model.metadata_props)


@pytest.mark.parametrize("text", ["4095", "9,3", "0,nan"])
def test_a_bad_value_range_is_refused(tmp_path, command, text):
    result = command("export", FIRST_RELEASE, "-o", tmp_path / "m.onnx", "--value-range", text)
    assert (result.status, "range is" in result.err) == (2, True)
