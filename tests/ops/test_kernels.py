import pytest

pytest.importorskip("triton", reason="Triton is for Linux only")

from rcnn_plugins import nms, proposals, roi_align


@pytest.mark.gpu
def test_a_new_input_size_compiles_nothing(monkeypatch):
    """Triton would compile again for a size of 1, and for each mix of sizes that are and are not multiples of 16."""
    import torch
    import triton

    from rcnn_plugins import eager

    def run(height, width):
        features, boxes = torch.ones(1, 8, height, width, device="cuda"), torch.ones(1, width, 4, device="cuda")
        layout = {"strides": [4], "min_areas": [0.0], "crop_size": 2, "sampling_ratio": 2, "aligned": True}
        roi_align.roi_align(eager.run, features, boxes, **layout)
        starts, sizes = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([0, width], [[9, 9]]))
        proposals.select_proposals(eager.run, boxes[..., 0], boxes, boxes[0], starts, sizes, top_k=4, min_size=0.0)

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    run(16, 32)
    first = len(compiled)
    run(1, 23)
    assert 0 < first == len(compiled)


def test_no_kernel_is_specialised_for_its_sizes():
    for plugin in (*proposals.PLUGINS, *nms.PLUGINS, *roi_align.PLUGINS):
        arguments = [name for name in plugin.kernel.arg_names if name.islower()]
        sizes = arguments[plugin.inputs : -plugin.outputs]
        options = getattr(plugin.kernel, "kwargs", None) or vars(plugin.kernel)  # interpreted, or compiled
        assert list(options["do_not_specialize"] or []) == sizes
