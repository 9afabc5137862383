"""Choosing each weight's code so that those not yet rounded make up for its error (GPTQ; Frantar et al., 2023).

Each group of weights is rounded on several grids near llama-quantize's, and keeps the one that costs least.
"""

import numpy as np
import torch
from torch import Tensor

from teachercache.model.cpu.matmul import linear
from teachercache.train.quantising import blocks

COLUMNS = 128  # that take in all the errors before them in one matmul
# In steps: how much wider a grid is made, and how far it is moved, in the types that have a minimum.
WIDENINGS = torch.linspace(-1.4, 1.4, 9)
WIDENINGS_AND_MOVES = torch.cartesian_prod(torch.linspace(-0.6, 0.6, 5), torch.linspace(-0.25, 0.25, 3))


def round_matrix(weight: Tensor, gram: Tensor, packed: np.ndarray, kind: blocks.Type) -> None:
    """Rewrite the `packed` blocks of (n, d) weights, for inputs whose (n, n) products are `gram`."""
    grids = nearby_grids(packed, kind).to(weight.device)
    by_output = grids.view(*grids.shape[:2], weight.shape[1], -1).permute(3, 1, 0, 2)
    codes, chosen = best_codes(weight, gram, by_output, blocks.levels(kind).to(weight.device))
    blocks.write_grids(packed, kind, chosen.permute(1, 2, 0).reshape(grids.shape[1:]).cpu())
    blocks.write_codes(packed, kind, codes.T.reshape(len(packed), -1).cpu())


def nearby_grids(packed: np.ndarray, kind: blocks.Type) -> Tensor:
    """(choices, 1 or 2, blocks, groups in each) grids, of which the blocks' own is one."""
    own = blocks.read_grids(packed, kind)
    intervals = len(blocks.levels(kind)) - 1
    if len(own) == 2:
        widenings, moves = WIDENINGS_AND_MOVES.T
        changes = torch.stack([widenings / intervals, moves - widenings / 2], 1)
        return blocks.storable(packed, kind, own + own[0] * changes[..., None, None])
    ratios = 1 + WIDENINGS / intervals
    if kind.name.startswith("IQ"):  # whose levels are lopsided, so that a mirror image is another grid
        ratios = torch.cat([ratios, -ratios])
    return blocks.storable(packed, kind, own * ratios[:, None, None, None])


def best_codes(weight: Tensor, gram: Tensor, grids: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of (n, d) weights, and the (groups, 1 or 2, d) best of their (groups, 1 or 2, choices, d) grids.

    The group with the largest inputs goes first, as does the largest input within it.
    """
    sizes = gram.diagonal().reshape(len(grids), -1)
    size = sizes.shape[1]
    groups = sizes.sum(1).argsort(descending=True)
    order = (sizes.argsort(descending=True)[groups] + size * groups[:, None]).flatten()
    # With gram = UDUᵀ, column i of U says how weight i makes up for the errors before it (LDLQ; Chee et al., 2023).
    shares = torch.linalg.cholesky(gram[order.flip(0)[:, None], order.flip(0)]).flip(0, 1).T
    costs = shares.diagonal().square()
    shares /= shares.diagonal().clone()[:, None]

    halves = torch.arange(int(levels[0]), int(levels[-1]) + 0.5, 0.5, device=levels.device)
    nearest = levels[torch.bucketize(halves, (levels[1:] + levels[:-1]) / 2, right=True)]
    errors = weight[order].contiguous()  # each row is its weights until it is rounded
    codes = torch.empty(weight.shape, dtype=torch.uint8, device=weight.device)
    chosen = torch.empty_like(grids[:, :, 0])
    for number, group in enumerate(groups.tolist()):
        rows = slice(number * size, (number + 1) * size)
        first = rows.start - rows.start % COLUMNS
        if first == rows.start:
            carried = linear(shares[first : first + COLUMNS, :first].contiguous(), errors[:first].T)
        owed = carried[rows.start - first :][:size].addmm_(shares[rows, first : rows.start], errors[first : rows.start])
        grid = grids[group].contiguous()
        picked, left, residuals = _round_group(errors[rows], owed, shares[rows, rows], grid, nearest)
        best = torch.tensordot(costs[rows], residuals.square_(), 1).min(0).indices[None, None]
        errors[rows], picked, chosen[group] = (x.take_along_dim(best, 1)[:, 0] for x in (left, picked, grid))
        codes[rows] = torch.bucketize(picked, levels)
    return codes[order.argsort()], chosen


def _round_group(
    weight: Tensor, owed: Tensor, shares: Tensor, grids: Tensor, nearest: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """On each grid: each weight's level, its error, and the part of that error which makes up for no other.

    `nearest` has the level for each half step, from the lowest up.
    """
    steps = grids[0].flatten()
    errors = weight[:, None] - grids[1:].sum(0)
    wanted = errors + owed[:, None]
    picked = torch.empty_like(errors)
    per_half = (2 / steps).nan_to_num_(0, 0, 0)
    earlier = errors.flatten(1)
    for i, (row, level) in enumerate(zip(wanted.flatten(1), picked.flatten(1), strict=True)):
        row.addmv_(earlier[:i].T, shares[i, :i])
        halves = torch.addcmul(-2 * nearest[0], row, per_half).clamp_(0, len(nearest) - 1)
        torch.index_select(nearest, 0, halves.int(), out=level)
        earlier[i].addcmul_(steps, level, value=-1)
    return picked, errors, wanted.addcmul_(grids[0], picked, value=-1)
