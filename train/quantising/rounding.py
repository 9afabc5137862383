"""Rounding a model's matrices again, a layer at a time, for the inputs that they get on some text.

Each token counts by how much the model's predictions depend on the map's output there (GuidedQuant; Kim et al., 2025).
Without that, a few tokens that matter far more than the rest, such as a row's first, are rounded for like any other.

A layer's last map is first refitted, as in a cut, to make up for all that rounding has changed in the stream so far.
Refitting the other maps too takes twice as long and gains little.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from gguf import GGUFReader, ReaderTensor
from torch import Tensor, nn
from transformers import PreTrainedModel

from teachercache.batches.batch import Batch
from teachercache.generation.decoder import next_tokens
from teachercache.generation.generate_options import GenerateConfig
from teachercache.losses.distillation import Counts, distillation_loss
from teachercache.losses.loss_options import LossConfig
from teachercache.model.cpu.allocator import release_freed_blocks
from teachercache.model.cpu.matmul import linear
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import autocast, has_fast_bf16
from teachercache.runtime.terminal import progress
from teachercache.train.quantising import blocks
from teachercache.train.quantising.codes import round_matrix
from teachercache.train.quantising.gguf_student import Counterpart, QuantisedLinear, blocks_of, matrix_of
from teachercache.train.shrinking.anatomy import find_anatomy, matrix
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


class RoundedMap:
    """One of the model's linear maps, its tensor in the file, and the sums of `refitting.py` over what it has seen."""

    def __init__(self, module: nn.Module, tensor: ReaderTensor, rows: Tensor, weights: Sequence[Tensor]) -> None:
        self._module = module
        self._tensor = tensor
        self._rows = rows
        self._weights = iter(weights)
        self._has_codes = tensor.tensor_type.name in blocks.CODES
        self._products = matrix(module).new_zeros(2 * [len(matrix(module))])
        self._cross: Tensor | None = None

    def note(self, inputs: Tensor, errors: Tensor | None = None) -> None:
        """Take in the next call's inputs, and any `errors` that its outputs should make up for."""
        if not self._has_codes:
            return
        weights = next(self._weights)[:, None]
        with torch.autocast(inputs.device.type, enabled=False):
            x = (inputs.flatten(0, -2) * weights).T.contiguous()
            add_products(self._products, x)
            if errors is not None:
                cross = linear(x, (errors.flatten(0, -2) * weights).T)
                self._cross = cross if self._cross is None else self._cross.add_(cross)

    def round(self, tokens: int) -> None:
        """Write new codes in the file, and give the map the file's weights."""
        wanted = matrix(self._module)
        if self._has_codes:
            self._products.diagonal().mul_(1 + DAMPING)
            gram = with_ridge(self._products, int(USEFUL_TOKENS * tokens))
            if self._cross is not None:
                wanted = wanted + torch.cholesky_solve(self._cross, torch.linalg.cholesky(gram))
            round_matrix(wanted[:, self._rows.argsort()], gram, blocks_of(self._tensor), self._tensor.tensor_type)
        weight = self._module.get_parameter("weight")
        weight.data = torch.empty_like(weight)  # the loaded one may be mapped from the teacher's file
        matrix(self._module).copy_(matrix_of(self._tensor, self._rows).T)


class Rounder:
    """Replaces the codes in a quantised `file` of a model, to suit each map's inputs under their `sensitivities`."""

    def __init__(
        self,
        model: PreTrainedModel,
        file: Path,
        counterparts: dict[str, Counterpart],
        batches: Sequence[Batch],
        weights: dict[str, list[Tensor]],
    ) -> None:
        self._reader = GGUFReader(file, "r+")
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        self._maps = {model.get_submodule(name): (counterparts[f"{name}.weight"], weights[name]) for name in weights}
        self._batches = batches
        self._tokens = sum(batch.labels.numel() for batch in batches)
        anatomy = find_anatomy(model.config)
        self._last = anatomy.mlp_out if anatomy and not anatomy.norms_outputs else None
        self._multiplier = getattr(model.config.get_text_config(), "residual_multiplier", 1)
        self._probe = LayerProbe(model, batches[0].input_ids.device, streamed=True)

    @torch.no_grad()
    def round_all(self) -> None:
        probe = self._probe
        teacher = [probe.run_layer(0, batch, None)[0] for batch in self._batches]
        student = teacher.copy() if self._last else []
        with progress("Rounding", len(probe.layers), "layers") as report:
            for number, layer in enumerate(probe.layers):
                with probe.holding(layer):
                    last = layer.get_submodule(self._last) if self._last else None
                    others = [x for x in layer.modules() if x in self._maps and x is not last]
                    self._round_plainly(number, others, teacher)
                    if last and last in self._maps:
                        self._round_to_teacher(number, last, student, teacher)
                    probe.advance(student, number, self._batches)
                release_freed_blocks()
                report(1)
        self._reader.data.flush()

    def _round_plainly(self, number: int, modules: Sequence[nn.Module], teacher: list[Tensor]) -> None:
        """Round some maps for the inputs that they get as the teacher's stream moves past their layer."""
        maps = {module: self._start(module) for module in modules}
        with ExitStack() as hooks:
            for module in maps:
                hooks.enter_context(module.register_forward_pre_hook(lambda each, x: maps[each].note(x[0])))
            self._probe.advance(teacher, number, self._batches)
        for each in maps.values():
            each.round(self._tokens)

    def _round_to_teacher(self, number: int, module: nn.Module, student: list[Tensor], teacher: list[Tensor]) -> None:
        """Refit and round a layer's last map. The student's stream is below the layer, and the teacher's above it."""
        probe = self._probe
        fitted = self._start(module)
        inputs: list[Tensor] = []
        with module.register_forward_pre_hook(lambda _, x: inputs.append(x[0])), probe.sharing_casts():
            for batch, stream, wanted in zip(self._batches, student, teacher, strict=True):
                errors = (wanted - probe.run_layer(number, batch, stream)[-1]) / self._multiplier
                for piece in probe.pieces(batch, errors):
                    fitted.note(inputs.pop(0), piece)
        fitted.round(self._tokens)

    def _start(self, module: nn.Module) -> RoundedMap:
        counterpart, weights = self._maps[module]
        return RoundedMap(module, self._tensors[counterpart.name], counterpart.rows, weights)
