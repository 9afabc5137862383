"""Chooses the layers to keep, by how far the model's predictions move without each."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from teachercache.batches.batch import NO_TARGET, Batch
from teachercache.model.layouts import Layout
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import autocast, has_fast_bf16
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import progress, say
from teachercache.storage.work import DamagedWorkError, Inputs, publishing, read_record
from teachercache.train.shrinking.anatomy import LayerRules, find_layers

SHORTLIST = 3  # layers that are measured again after each drop. All of them would cost the square of the depth
GROUP = 8  # candidates that share one pass of the teacher's head, and that an interruption can lose
_RECORD = "search.json"


class LayerProbe:
    """Runs a model in fp32 on a device, with some of its parts left out.

    The layers of one that is `streamed` stay on the host as they were loaded, and each is copied over as it runs.
    """

    def __init__(self, model: PreTrainedModel, device: torch.device, streamed: bool = False) -> None:
        self.layers = list(find_layers(model))
        self._device = device
        self._shared_keys: dict[int, dict[str, Any]] = defaultdict(dict)  # that Gemma 4's layers lend, by batch
        self._away = set(self.layers if streamed else ())
        staying = {x for layer in self._away for x in layer.parameters()}
        for tensor in {*model.parameters(), *model.buffers()} - staying:
            tensor.data = tensor.data.to(device, torch.float32 if tensor.is_floating_point() else None)
        for layer in self._away:
            layer.forward = partial(self._run_streamed, layer)
        self.packed = PackedModel(model.eval())
        self.packed.flat = None  # the cut patches the model's own modules, and must compare like with like
        self.precision = "bf16" if has_fast_bf16(model.device) else "fp32"
        outputs: list[Any] = []  # some architectures' layers return a tuple, which a skipped one must mimic
        with self.layers[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
            model(input_ids=torch.ones(1, 2, dtype=torch.int64, device=model.device), use_cache=False)
        self._extras = len(outputs[0]) - 1 if isinstance(outputs[0], tuple | list) else None

    def hidden(self, batch: Batch, kept: Collection[int], forwards: Mapping[nn.Module, Callable[..., Any]]) -> Tensor:
        """The (T, d) input of the head when only the `kept` layers run, and `forwards` stand in for some modules."""
        replaced = {layer: self._skip for index, layer in enumerate(self.layers) if index not in kept} | dict(forwards)
        with ExitStack() as stack, autocast(self._device, self.precision):
            for module, forward in replaced.items():
                stack.enter_context(patch.object(module, "forward", forward))
            return self.packed(batch).hidden[0]

    def run_layer(
        self,
        index: int,
        batch: Batch,
        stream: Tensor | None,
        forwards: Mapping[nn.Module, Callable[..., Any]] = {},
        watched: nn.Module | None = None,
    ) -> list[Tensor]:
        """Run one layer on a (1, T, d) stream, or else on the embeddings.

        Gives the layer's input, the input of any `watched` module in it, and the layer's output.
        """
        layer = self.layers[index]
        forward = layer.forward
        padded = self._rectangles(batch)
        pieces = iter(()) if stream is None else self.pieces(batch, stream)
        seen: list[Any] = []  # the results, for each rectangle in turn

        def substitute(embeddings: Tensor, *arguments: Any, **options: Any) -> Tensor:
            seen.append(embeddings if stream is None else next(pieces))
            if "shared_kv_states" in options:  # they must outlive the pass, which runs only this layer
                options["shared_kv_states"] = self._shared_keys[id(batch)]
            seen.append(forward(seen[-1], *arguments, **options))
            return embeddings

        with watched.register_forward_pre_hook(lambda _, x: seen.append(x[0])) if watched else nullcontext():
            self.hidden(batch, (), {layer: substitute, **forwards})
        results = 3 if watched else 2
        return [padded.scatter(seen[i::results])[None] for i in range(results)] if padded else seen

    def advance(
        self,
        streams: list[Tensor],
        index: int,
        batches: Sequence[Batch],
        forwards: Mapping[nn.Module, Callable[..., Any]] = {},
    ) -> None:
        """Move each batch's stream past a layer, in place."""
        with self.sharing_casts():
            for i, stream in enumerate(streams):
                streams[i] = self.run_layer(index, batches[i], stream, forwards)[-1]

    def sharing_casts(self) -> AbstractContextManager[Any]:
        """Passes within it cast each weight once, so no weight may change there."""
        return autocast(self._device, self.precision)

    def pieces(self, batch: Batch, stream: Tensor) -> Iterator[Tensor]:
        """A (1, T, d) stream as a layer gets it, call by call."""
        padded = self._rectangles(batch)
        return padded.gather(stream[0]) if padded else iter([stream])

    @contextmanager
    def holding(self, layer: nn.Module, changes: bool = False) -> Iterator[None]:
        """Have a layer on the device, and keep any `changes` to its weights."""
        stored = {x: x.data for x in layer.parameters()} if layer in self._away else {}
        self._away.discard(layer)
        for weight, data in stored.items():
            weight.data = data.to(self._device, torch.float32)
        yield
        for weight, data in stored.items():
            weight.data = weight.data.to(data) if changes else data
            self._away.add(layer)

    def at_targets(self, batches: Sequence[Batch], kept: Collection[int]) -> Tensor:
        """As `hidden`, for the positions that have a target."""
        return torch.cat([self.hidden(batch, kept, {})[batch.labels[0] != NO_TARGET] for batch in batches])

    def _rectangles(self, batch: Batch) -> Layout | None:
        return self.packed.rectangles(Layout(batch.lengths.numpy(), self._device))

    def _run_streamed(self, layer: nn.Module, *arguments: Any, **options: Any) -> Any:
        with self.holding(layer):
            return type(layer).forward(layer, *arguments, **options)

    def _skip(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return hidden_states if self._extras is None else (hidden_states, *[None] * self._extras)


def choose_layers(probe: LayerProbe, batches: Sequence[Batch], number: int, inputs: Inputs, folder: Path) -> list[int]:
    """Drop one layer at a time, each the one that adds least to the KL from the whole model.

    Every KL is stored in `folder`, so a search of the same inputs that was interrupted replays them and goes on.
    """
    identity = fingerprint([inputs, probe.precision, [batch.input_ids.tolist() for batch in batches]])
    kls: dict[str, float] = {}  # by the layers that ran
    with suppress(DamagedWorkError):  # or absent
        stored = read_record(folder / _RECORD, folder)
        if stored["identity"] == identity:
            kls = stored["kls"]
            say("Going on with the search for layers.")

    kept = list(range(len(probe.layers)))
    teacher = probe.at_targets(batches, kept)
    rules = LayerRules(probe.packed.model)
    costs: dict[int, float] = {}  # what dropping each layer added to the KL, when it was last measured
    so_far = 0.0
    with progress("Choosing layers", len(kept) - number, "dropped") as advance:
        while len(kept) > number:
            trials = {layer: [each for each in kept if each != layer] for layer in kept}
            candidates = [layer for layer in kept if rules.allows(trials[layer], number)]
            if costs:
                candidates = sorted(candidates, key=costs.__getitem__)[:SHORTLIST]
            trials = {layer: trials[layer] for layer in candidates}
            while group := [trial for trial in trials.values() if str(trial) not in kls][:GROUP]:
                students = [probe.at_targets(batches, trial) for trial in group]
                kls.update(zip(map(str, group), probe.packed.head.mean_kls(teacher, students), strict=True))
                with publishing(folder, _RECORD, {"identity": identity, "kls": kls}):
                    pass  # the record is all that there is to store
            costs |= {layer: kls[str(trial)] - so_far for layer, trial in trials.items()}
            dropped = min(candidates, key=costs.__getitem__)
            kept.remove(dropped)
            so_far += costs[dropped]
            advance(1)
    return kept
