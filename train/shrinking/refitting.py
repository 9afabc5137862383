"""Walks up the layers, choosing each one's heads and neurons and refitting it to the teacher's residual stream.

Each fit sees what the cut layers below really give, so it also makes up for their errors and for dropped layers.
The two streams take 8 bytes for each token and dimension. What is cut gets weight 0, and is removed at the end.

A map has (n, d) weights W and has seen (T, n) inputs X, on which its output fell short by the (T, d) errors E. The
new weights V minimise ‖XV − (XW + E)‖² + λ‖V − W‖². The last term keeps what the text does not exercise as it was.
That needs only `gram`, XᵀX + λI, and `cross`, XᵀE. A bias is one more input, always 1, and the last.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.batches.batch import Batch
from teachercache.model.cpu.matmul import linear
from teachercache.runtime.terminal import progress
from teachercache.train.shrinking.anatomy import Anatomy, find_anatomy, find_layers, matrix, tables_by_layer
from teachercache.train.shrinking.layer_search import LayerProbe
from teachercache.train.shrinking.shapes import StudentShape, student_config

RIDGE = 0.5  # λ is the weight of this many average tokens for each input
MIN_RIDGE = 1e-3  # of XᵀX's mean diagonal, so that fp32 can solve
ROUNDS = 32  # of dropping neurons. Each costs an update of an (n, n) inverse
BLOCK = 512  # rows of XᵀX at a time

Half = Literal["attention", "mlp"]
KeptChannels = tuple[Tensor, Tensor]  # the indices of the inputs that a layer's two output maps keep


class Refitter:
    def __init__(self, probe: LayerProbe, anatomy: Anatomy, batches: Sequence[Batch]) -> None:
        self._probe = probe
        self._anatomy = anatomy
        self._batches = batches
        self._config = probe.packed.model.config.get_text_config()
        # Whether a layer runs in one piece, as where both halves read its input. Only its MLP is then refitted.
        self._whole = not anatomy.attention_out or getattr(self._config, "use_parallel_residual", False)
        self._neurons = len(matrix(probe.layers[0].get_submodule(anatomy.mlp_out)))  # some later layers have more
        self._teacher = [probe.run_layer(0, batch, None)[0] for batch in batches]
        self._student = self._teacher.copy()

    def fit(self, kept: Sequence[int], shape: StudentShape) -> dict[int, KeptChannels]:
        channels = {}
        with progress("Refitting", kept[-1] + 1, "layers") as advance:
            for layer in range(kept[-1] + 1):
                if layer in kept:
                    above = range(layer + 1, len(self._probe.layers) if layer == kept[-1] else 0)
                    with self._probe.holding(self._probe.layers[layer], changes=True):
                        attention = torch.empty(0) if self._whole else self._fit_half(layer, "attention", shape)
                        channels[layer] = attention.cpu(), self._fit_half(layer, "mlp", shape, above).cpu()
                else:
                    self._advance(self._teacher, layer)
                advance(1)
        return channels

    def _fit_half(self, layer: int, half: Half, shape: StudentShape, above: Sequence[int] = ()) -> Tensor:
        """Cut and refit one output map, and move both streams past it. It also stands in for the layers `above`."""
        output = self._probe.layers[layer].get_submodule(getattr(self._anatomy, f"{half}_out"))
        weight = matrix(output)
        bias = dict(output.named_parameters()).get("bias")
        kept = torch.arange(len(weight), device=weight.device)
        self._advance(self._teacher, layer, half)
        for dropped in above:
            self._advance(self._teacher, dropped)
        weights = weight if bias is None else torch.cat([weight, bias[None]])
        gram, cross, scales = self._measure(layer, half, output, *weights.shape)
        heads = self._config.num_attention_heads
        if half == "mlp" and shape.mlp and shape.mlp < self._neurons:
            kept = best_neurons(gram, cross, weights, scales, len(weight), shape.mlp * len(weight) // self._neurons)
        elif half == "attention" and shape.heads and shape.key_value_heads and shape.heads < heads:
            groups = self._config.num_key_value_heads
            layout = groups, heads // groups, len(weight) // heads
            each = shape.heads // shape.key_value_heads
            chosen = best_heads(gram, weights * scales, layout, shape.key_value_heads, each)
            kept = kept.view(heads, -1)[chosen].flatten()
        fitted = refit(gram, cross, weights, F.pad(kept, (0, int(bias is not None)), value=len(weight)))
        weight.copy_(fitted[: len(weight)])
        if bias is not None:
            bias.copy_(fitted[-1])
        self._advance(self._student, layer, half)
        return kept

    def _measure(self, layer: int, half: Half, output: nn.Module, n: int, d: int) -> tuple[Tensor, Tensor, Tensor]:
        """`gram` and `cross` over the text, and the (d,) weight of an error in each dimension of the stream."""
        products = self._teacher[0].new_zeros(n, n)
        cross = products.new_zeros(n, d)
        power = products.new_zeros(d)
        for batch, student, teacher in zip(self._batches, self._student, self._teacher, strict=True):
            _, inputs, result = self._probe.run_layer(layer, batch, student, self._silencing(layer, half), output)
            # Tokens count by their relative error, which is what the next norm sees.
            importance = teacher[0].norm(dim=1, keepdim=True).clamp_min(1e-6).reciprocal()
            x = F.pad(inputs[0] * importance, (0, n - inputs.shape[2])).T.contiguous()
            x[inputs.shape[2] :] = importance.T  # the bias's input, if there is one
            add_products(products, x)
            if not self._anatomy.norms_outputs:  # otherwise the map is fitted to what it gave before the cut
                cross += linear(x, ((teacher - result)[0] * importance).T)
            power += (teacher[0] * importance).square().sum(0)
        cross /= getattr(self._config, "residual_multiplier", 1)  # by which Granite scales what a layer adds
        tokens = sum(stream.shape[1] for stream in self._teacher)
        return with_ridge(products, tokens), cross, (power + power.median()).rsqrt()

    def _advance(self, streams: list[Tensor], index: int, half: Half | None = None) -> None:
        self._probe.advance(streams, index, self._batches, self._silencing(index, half))

    def _silencing(self, index: int, half: Half | None) -> dict[Any, Any]:
        """What stands in for a layer's other half, so that it adds nothing."""
        layer = self._probe.layers[index]
        if half == "attention":
            return {layer.mlp: torch.zeros_like}
        if half == "mlp" and not self._whole and self._anatomy.attention_out:
            attention = layer.get_submodule(self._anatomy.attention_out.split(".")[0])
            return {attention: lambda hidden_states, **_: (torch.zeros_like(hidden_states), None)}
        return {}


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


def remove_cut_parts(
    model: PreTrainedModel, shape: StudentShape, kept: Sequence[int], channels: Mapping[int, KeptChannels]
) -> None:
    """Make the weights fit the student's config. The model can then be saved but not run: it knows its old shape."""
    layers = find_layers(model)
    anatomy = find_anatomy(model.config)
    text = model.config.get_text_config()
    if anatomy:
        for position, index in enumerate(kept):
            part = layers[index].get_submodule
            queries, neurons = channels[index]
            before = len(matrix(part(anatomy.mlp_out)))
            for name in anatomy.mlp_in:  # one may hold the gate and the up map side by side
                _keep(
                    part(name), outputs=torch.arange(matrix(part(name)).shape[1]).view(-1, before)[:, neurons].flatten()
                )
            _keep(part(anatomy.mlp_out), inputs=neurons)
            if shape.heads != text.num_attention_heads:
                width = matrix(part("self_attn.q_proj")).shape[1] // text.num_attention_heads
                shared = text.num_attention_heads // text.num_key_value_heads
                keys = (queries // width // shared * width + queries % width).unique()  # that those queries read
                _keep(part("self_attn.q_proj"), outputs=queries)
                _keep(part("self_attn.k_proj"), outputs=keys)
                _keep(part("self_attn.v_proj"), outputs=keys)
                _keep(part("self_attn.o_proj"), inputs=queries)
            if getattr(text, "scale_attn_by_inverse_layer_idx", False):  # the queries make up for the new index
                for parameter in part("attn.c_attn").parameters():
                    parameter[..., : text.hidden_size] *= (position + 1) / (index + 1)
    for table, dimension in tables_by_layer(model):
        slices = table.get_parameter("weight").chunk(len(layers), dimension)
        table.weight = nn.Parameter(torch.cat([slices[index] for index in kept], dimension))
    for index in sorted(set(range(len(layers))) - set(kept), reverse=True):
        del layers[index]
    model.config = student_config(model.config, shape, kept)


def _keep(linear: nn.Module, inputs: Tensor | slice = slice(None), outputs: Tensor | slice = slice(None)) -> None:
    weight = matrix(linear)[inputs][:, outputs]
    linear.weight = nn.Parameter((weight if isinstance(linear, Conv1D) else weight.T).contiguous())
    if isinstance(linear.bias, torch.Tensor):
        linear.bias = nn.Parameter(linear.bias[outputs])
