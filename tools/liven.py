"""Random weights that behave like trained ones: signals keep their scale, and the heads give many detections.

The scripts that run inside the other frameworks' environments import this too, so it needs nothing but PyTorch.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)

SPREADS = {  # of a layer's outputs, by its name
    r"rpn.*(bbox_pred|anchor_deltas|rpn_reg|deltas)$": 0.1,
    r"(bbox_pred|fc_reg|deltas)$": 0.3,
    r"(cls_score|fc_cls|cls_logits|objectness_logits|rpn_cls|objectness|logits)$": 1.5,
}


@torch.no_grad()
def liven(model: M, run: Callable[[], object]) -> M:
    """Fit each layer to what it is given, the first time that `run()` reaches it."""
    hooks: dict[str, Any] = {}

    def fit_norm(name: str, module: Any, inputs: Any) -> None:
        hooks.pop(name).remove()
        module.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        variance = inputs[0].var((0, 2, 3))
        module.running_var.copy_(variance + variance.mean())
        module.weight.uniform_(0.7, 1.3).mul_(0.3 if re.search(r"bn3|conv3\.norm|block\.[23]\.1", name) else 1)
        module.bias.normal_(0.1, 0.2)

    def fit_layer(name: str, module: Any, inputs: Any) -> None:
        hooks.pop(name).remove()
        module.bias.zero_()
        outputs = module.forward(*inputs)
        spread = next((value for pattern, value in SPREADS.items() if re.search(pattern, name)), 1)
        mean = outputs.transpose(0, 1).flatten(1).mean(1) * (spread == 1.5)  # so that no class always wins
        scale = spread / (outputs.transpose(0, 1).flatten(1) - mean[:, None]).std()
        module.weight.mul_(scale)
        module.bias.normal_(0, 0.1).sub_(mean * scale)

    for name, module in model.named_modules():
        fit = None
        if hasattr(module, "running_var"):
            fit = fit_norm
        elif isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(module.weight)
            fit = fit_layer if module.bias is not None and not getattr(module, "norm", None) else None
        if fit:
            hooks[name] = module.register_forward_pre_hook(partial(fit, name))
    run()
    for hook in hooks.values():
        hook.remove()
    return model
