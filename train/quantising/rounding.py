"""Rounding a model's matrices again, a layer at a time, for the inputs that they get on some text.

Each token counts by how much the model's predictions depend on the map's output there (GuidedQuant; Kim et al., 2025).
Without that, a few tokens that matter far more than the rest, such as a row's first, are rounded for like any other.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from gguf import GGUFReader
from torch import Tensor, nn
from transformers import PreTrainedModel

from teachercache.batches.batch import Batch
from teachercache.generation.decoder import next_tokens
from teachercache.generation.generate_options import GenerateConfig
from teachercache.losses.distillation import Counts, distillation_loss
from teachercache.losses.loss_options import LossConfig
from teachercache.model.cpu.allocator import release_freed_blocks
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import autocast, has_fast_bf16
from teachercache.runtime.terminal import progress
from teachercache.train.quantising import blocks
from teachercache.train.quantising.codes import round_matrix
from teachercache.train.quantising.gguf_student import Counterpart, QuantisedLinear, blocks_of
from teachercache.train.shrinking.anatomy import matrix
from teachercache.train.shrinking.layer_search import LayerProbe
from teachercache.train.shrinking.refitting import add_products, with_ridge

# A few tokens carry much of the weight, so the inputs' measured correlations are trusted less than in a cut.
USEFUL_TOKENS = 0.5  # as a share, for the ridge
DAMPING = 0.15  # of each input's own square


def sensitivities(model: PreTrainedModel, batches: Sequence[Batch], checkpointed: bool) -> dict[str, list[Tensor]]:
    """For each quantised map and each call of it, the norm of the loss's gradient at each token's output.

    The labels are drawn from the model itself, so the squares estimate the Fisher information, the KL's curvature.
    """
    device = batches[0].input_ids.device
    packed = PackedModel(model.requires_grad_(False).to(device)).eval()
    model.enable_input_require_grads()
    for layer in packed.blocks:
        layer.gradient_checkpointing = layer.training = checkpointed
    norms: dict[str, dict[int, Tensor]] = defaultdict(dict)
    calls = count()

    def watch(name: str, _: nn.Module, __: object, output: Tensor) -> None:
        call = next(calls)
        output.register_hook(lambda x: norms[name].update({call: x.flatten(0, -2).float().norm(dim=1)}))

    for name, module in model.named_modules():
        if isinstance(module, QuantisedLinear):
            module.register_forward_hook(partial(watch, name))
    sampling = GenerateConfig(temperature=1, top_p=1)
    with progress("Weighing the tokens", len(batches), "batches") as advance:
        for number, batch in enumerate(batches):
            with autocast(device, "bf16" if has_fast_bf16(device) else "fp32"):
                output = packed(batch)
            hidden = output.hidden[0].detach()
            labels = torch.empty_like(batch.labels)
            for chunk in output.head.chunks(len(hidden)):
                keys = np.arange(chunk.start, chunk.stop)
                labels[0, chunk] = next_tokens(output.head.logits(hidden[chunk]), keys, number, sampling)
            losses = distillation_loss(output, replace(batch, labels=labels), LossConfig(kd="none"), Counts(1, 1, 1))
            losses.loss.backward()
            advance(1)
    return {name: [by_call[call] for call in sorted(by_call)] for name, by_call in norms.items()}


@torch.no_grad()
def round_again(
    model: PreTrainedModel,
    file: Path,
    counterparts: dict[str, Counterpart],
    batches: Sequence[Batch],
    weights: dict[str, list[Tensor]],
) -> None:
    """Replace the codes in a quantised `file` of the model, to suit each map's inputs under their `sensitivities`."""
    reader = GGUFReader(file, "r+")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    stored = {name: tensors[counterparts[f"{name}.weight"].name] for name in weights}
    names = {model.get_submodule(name): name for name in weights if stored[name].tensor_type.name in blocks.CODES}
    probe = LayerProbe(model, batches[0].input_ids.device, streamed=True)
    streams: list[Tensor | None] = [None] * len(batches)
    tokens = sum(batch.labels.numel() for batch in batches)
    with progress("Rounding", len(probe.layers), "layers") as advance:
        for number, layer in enumerate(probe.layers):
            with probe.holding(layer):
                products = {x: matrix(x).new_zeros(2 * [len(matrix(x))]) for x in layer.modules() if x in names}
                with ExitStack() as hooks:
                    for each, total in products.items():
                        note = partial(_note_input, total, iter(weights[names[each]]))
                        hooks.enter_context(each.register_forward_pre_hook(note))
                    for i, batch in enumerate(batches):
                        streams[i] = probe.run_layer(number, batch, streams[i])[-1]
                for each, total in products.items():
                    rows = counterparts[f"{names[each]}.weight"].rows
                    total.diagonal().mul_(1 + DAMPING)
                    gram, tensor = with_ridge(total, int(USEFUL_TOKENS * tokens)), stored[names[each]]
                    round_matrix(matrix(each)[:, rows.argsort()], gram, blocks_of(tensor), tensor.tensor_type)
            release_freed_blocks()
            advance(1)
    reader.data.flush()


def _note_input(total: Tensor, weights: Iterator[Tensor], _: nn.Module, inputs: tuple[Tensor]) -> None:
    [x] = inputs
    with torch.autocast(x.device.type, enabled=False):
        add_products(total, (x.flatten(0, -2) * next(weights)[:, None]).T.contiguous())
