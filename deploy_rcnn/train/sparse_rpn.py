"""The RPN's outputs at the sampled anchors alone.

Its loss reads 256 anchors an image, so a backward pass over whole levels would be nearly all zeros, and a fifth of a
step. This gives the same gradients from the 3x3 patches round those anchors.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deploy_rcnn.model.rpn import RegionProposalNetwork


def rpn_at(rpn: RegionProposalNetwork, pyramid: list[Tensor], index: Tensor) -> tuple[Tensor, Tensor]:
    """Logits [B, S] and deltas [B, S, 4] of the anchors `index` [B, S], for an RPN with one convolution."""
    each = rpn.config.anchors_per_cell
    batch, rows = index.shape
    cell = index // each
    corner = torch.zeros_like(index)
    line = torch.zeros_like(index)
    cells = bordered_cells = 0
    for level in pyramid:
        height, width = level.shape[2:]
        own = cell - cells
        corner = torch.where(own >= 0, own + own // width * 2 + bordered_cells, corner)
        line = line.masked_fill(own >= 0, width + 2)
        cells = cells + height * width
        bordered_cells = bordered_cells + (height + 2) * (width + 2)
    table = torch.cat([F.pad(level.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).flatten(1, 2) for level in pyramid], 1)
    steps = torch.arange(3, device=index.device)
    images = torch.arange(batch, device=index.device)[:, None]
    around = (corner + images * bordered_cells)[..., None, None] + steps[:, None] * line[..., None, None] + steps
    patches = table.flatten(0, 1).index_select(0, around.flatten()).view(batch, rows, -1)

    def apply(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
        return F.linear(inputs, layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias)

    hidden = apply(next(x for x in rpn.trunk.modules() if isinstance(x, nn.Conv2d)), patches).relu()
    which = (index - cell * each)[..., None]
    deltas = apply(rpn.deltas, hidden).view(batch, rows, each, 4).take_along_dim(which[..., None], 2)
    return apply(rpn.objectness, hidden).gather(2, which)[..., 0], deltas[:, :, 0]
