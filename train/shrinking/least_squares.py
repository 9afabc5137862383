"""The mathematics of cutting a linear map's inputs and refitting the rest.

A map has (n, d) weights W and has seen (T, n) inputs X, on which its output fell short by the (T, d) errors E. The
new weights V minimise ‖XV − (XW + E)‖² + λ‖V − W‖². The last term keeps what the text does not exercise as it was.
These functions need only `gram`, XᵀX + λI, and `cross`, XᵀE. A bias is one more input, always 1, and the last.
"""

import torch
from torch import Tensor

from teachercache.model.cpu.matmul import linear

RIDGE = 0.5  # λ is the weight of this many average tokens for each input
MIN_RIDGE = 1e-3  # of XᵀX's mean diagonal, so that fp32 can solve
ROUNDS = 32  # of dropping neurons. Each costs an update of an (n, n) inverse
BLOCK = 512  # rows of XᵀX at a time


def add_products(products: Tensor, x: Tensor) -> None:
    """Add XᵀX to the upper triangle of the (n, n) `products`, for about half of the whole's cost. `x` is Xᵀ."""
    for start in range(0, len(x), BLOCK):
        products[start : start + BLOCK, start:] += linear(x[start : start + BLOCK], x[start:])


def with_ridge(products: Tensor, tokens: int) -> Tensor:
    """XᵀX + λI, from the upper triangle of the (n, n) XᵀX."""
    gram = products.triu() + products.triu(1).T
    share = max(RIDGE * len(products) / tokens, MIN_RIDGE)
    gram.diagonal().add_((share * products.diagonal().mean()).clamp_min(1e-20))
    return gram


def refit(gram: Tensor, cross: Tensor, weights: Tensor, kept: Tensor) -> Tensor:
    """The best (n, d) weights that are zero except in the `kept` rows."""
    lost = weights.index_fill(0, kept, 0)
    change = torch.cholesky_solve(cross[kept] + gram[kept] @ lost, torch.linalg.cholesky(gram[kept][:, kept]))
    return torch.zeros_like(weights).index_copy_(0, kept, weights[kept] + change)


def best_neurons(gram: Tensor, cross: Tensor, weights: Tensor, scales: Tensor, neurons: int, number: int) -> Tensor:
    """The (number,) indices to keep of the first `neurons` inputs. The (d,) `scales` weigh the outputs' errors.

    Each round drops those whose loss the others can best make up for, as in Optimal Brain Surgeon: with P the inverse
    of `gram`, dropping input i and refitting adds ‖Vᵢ‖² / Pᵢᵢ to the error.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    fitted = (weights + inverse @ cross) * scales
    kept = torch.arange(neurons, device=gram.device)
    per_round = -(-(neurons - number) // ROUNDS)
    while len(kept) > number:
        order = (fitted.square().sum(1) / inverse.diagonal())[kept].argsort()
        dropping = min(per_round, len(kept) - number)
        dropped = kept[order[:dropping]]
        kept = kept[order[dropping:]]
        rows = inverse[dropped]
        shares = torch.linalg.solve(rows[:, dropped], rows).T
        fitted.addmm_(shares, fitted[dropped], alpha=-1)
        inverse.addmm_(shares, rows, alpha=-1)
    return kept.sort().values


def best_heads(gram: Tensor, weights: Tensor, heads: tuple[int, int, int], groups: int, each: int) -> Tensor:
    """The (groups × each,) indices of the heads that write most to the output, as many from each group that is kept.

    `heads` is the layout of the inputs: the key-value groups, the query heads in each, and a head's width.
    """
    pairs, shared, width = heads
    spans = [slice(head * width, (head + 1) * width) for head in range(pairs * shared)]
    energy = torch.stack([(gram[span, span] @ weights[span] * weights[span]).sum() for span in spans])
    within = energy.view(pairs, shared).topk(each)
    chosen = within.values.sum(1).topk(groups).indices
    return (chosen[:, None] * shared + within.indices[chosen]).flatten().sort().values
