"""Choosing each weight's code so that those not yet rounded make up for its error (GPTQ; Frantar et al., 2023).

The scales stay those of llama-quantize. One layer is in fp32 at a time.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from gguf import GGUFReader
from torch import Tensor, nn
from transformers import PreTrainedModel

from teachercache.batches.batch import Batch
from teachercache.runtime.terminal import progress
from teachercache.train.quantising import blocks
from teachercache.train.quantising.gguf_student import Counterpart, blocks_of
from teachercache.train.shrinking.anatomy import matrix
from teachercache.train.shrinking.layer_search import LayerProbe
from teachercache.train.shrinking.refitting import add_products, with_ridge

COLUMNS = 128  # that are rounded before their errors are passed on to the rest in one matmul


@torch.no_grad()
def round_again(
    model: PreTrainedModel, file: Path, counterparts: dict[str, Counterpart], batches: Sequence[Batch]
) -> None:
    """Replace the codes in a quantised `file` of the model, to suit the inputs that each map has on some text."""
    reader = GGUFReader(file, "r+")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    stored = {model.get_submodule(name.rpartition(".")[0]): x for name, x in counterparts.items()}
    probe = LayerProbe(model, batches[0].input_ids.device, streamed=True)
    streams: list[Tensor | None] = [None] * len(batches)
    tokens = sum(batch.labels.numel() for batch in batches)
    with progress("Rounding", len(probe.layers), "layers") as advance:
        for number, layer in enumerate(probe.layers):
            maps = [
                x for x in layer.modules() if x in stored and tensors[stored[x].name].tensor_type.name in blocks.CODES
            ]
            with probe.holding(layer):
                products: dict[nn.Module, Tensor] = {}
                with ExitStack() as hooks:
                    note = partial(_note_input, products, [])
                    for each in maps:
                        hooks.enter_context(each.register_forward_pre_hook(note))
                    streams = [probe.run_layer(number, *each)[-1] for each in zip(batches, streams, strict=True)]
                for each in maps:
                    name, rows, _ = stored[each]
                    packed = blocks_of(tensors[name])
                    kind = tensors[name].tensor_type
                    weight = matrix(each)[:, rows.argsort()]
                    low, span, levels = (x.to(weight.device) for x in blocks.grid(packed, kind))
                    low, span = (x.view(len(rows), -1).T for x in (low, span))
                    codes = best_codes(weight, with_ridge(products[each], tokens), low, span, levels)
                    blocks.write_codes(packed, kind, codes.T.reshape(len(packed), -1).cpu())
            advance(1)
    reader.data.flush()


def _note_input(
    products: dict[nn.Module, Tensor], last: list[Tensor], module: nn.Module, inputs: tuple[Tensor]
) -> None:
    """Add to a map's XᵀX. Maps that read the `last` input again, as K and V do, share its sum."""
    [x] = inputs
    if last and last[0] is x:
        products[module] = last[1]
        return
    total = products.setdefault(module, x.new_zeros(x.shape[-1], x.shape[-1], dtype=torch.float32))
    with torch.autocast(x.device.type, enabled=False):
        add_products(total, x.flatten(0, -2).float().T.contiguous())
    last[:] = x, total


def best_codes(weight: Tensor, gram: Tensor, low: Tensor, span: Tensor, levels: Tensor) -> Tensor:
    """The codes of (n, d) weights, each of which can be low + span · levels[code]. The largest inputs go first."""
    order = gram.diagonal().argsort(descending=True)
    weight, low, span = weight[order], low[order], span[order]
    # The upper Cholesky factor of the inverse. Its row i says how the later weights make up for an error in weight i.
    reversed_factor = torch.linalg.cholesky(gram[order.flip(0)][:, order.flip(0)]).flip(0, 1)
    factor = torch.linalg.solve_triangular(reversed_factor, torch.eye(len(gram), device=gram.device), upper=True)
    shares = factor / factor.diagonal()[:, None]
    edges = (levels[1:] + levels[:-1]) / 2
    codes = torch.empty(weight.shape, dtype=torch.uint8, device=weight.device)
    for first in range(0, len(weight), COLUMNS):
        stop = min(first + COLUMNS, len(weight))
        for i in range(first, stop):
            above = weight[i].sub_(low[i])
            codes[order[i]] = code = torch.bucketize(above / span[i], edges)
            error = above.addcmul_(span[i], levels[code], value=-1)
            weight[i + 1 : stop].addr_(shares[i, i + 1 : stop], error, alpha=-1)
        weight[stop:].addmm_(
            shares[first:stop, stop:].T, weight[first:stop], alpha=-1
        )  # those rows now hold the errors
    return codes
