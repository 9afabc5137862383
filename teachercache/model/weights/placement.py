"""Where the weights of a model that is only run are held: on its device, on other GPUs, in host memory or on disk.

accelerate moves activations between GPUs, and brings a streamed weight to the device each time its layer runs.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from rich.filesize import decimal
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from teachercache.errors import TeacherCacheError
from teachercache.model.model_options import size_in_bytes
from teachercache.runtime.devices import DTYPES, choose_device, has_fast_bf16, token_budget
from teachercache.runtime.launch import launched
from teachercache.runtime.memory import free_bytes
from teachercache.runtime.terminal import announce, count

WEIGHTS_SHARE = 0.75  # of a device's free memory, unless --max-memory is given. The rest is for a pass
LARGEST_PASS = 16  # times the usual one, when weights are streamed

Place = int | str  # as accelerate names it: a GPU's number, "mps", "cpu" or "disk"
_HOST: set[Place] = {"cpu", "disk"}  # from which weights are streamed to the model's own device


@dataclass(frozen=True)
class Placement:
    """How to run a model. The names `auto` and `cuda` allow every GPU; any other device is used alone."""

    where: str | torch.device = "cpu"
    max_memory: str | None = None
    precision: str = "auto"

    @property
    def device(self) -> torch.device:
        return choose_device(self.where) if isinstance(self.where, str) else self.where

    def precision_for(self, stored: torch.dtype | None) -> str:
        """The precision to compute in. `auto` follows the checkpoint, but not into emulated bf16 on a GPU."""
        if self.precision != "auto":
            return self.precision
        if stored == torch.bfloat16 and self.device.type == "cuda" and not has_fast_bf16(self.device):
            return "fp16"
        return next((name for name, dtype in DTYPES.items() if dtype == stored), "fp32")

    def has_room(self, size: int) -> bool:
        """Whether the device may hold so many bytes of weights."""
        allowed = not self.max_memory or size <= size_in_bytes(self.max_memory)
        return allowed and size <= WEIGHTS_SHARE * free_bytes(self.device)

    def holds_in_fp32(self, model: PreTrainedModel) -> bool:
        """Whether a model that is placed has room to widen its 16-bit weights."""
        size = sum(x.nbytes for x in model.parameters())
        allowed = not self.max_memory or 2 * size <= size_in_bytes(self.max_memory)
        fits = allowed and not is_spread(model) and size <= WEIGHTS_SHARE * free_bytes(self.device)
        return fits or model.dtype == torch.float32

    def device_map(self, skeleton: PreTrainedModel, quantizer: HfQuantizer | None = None) -> dict[str, Place]:
        """Give each layer of a model on the meta device a place. All else stays on the device."""
        dtype = DTYPES[self.precision_for(skeleton.dtype)]
        if dtype != skeleton.dtype:
            skeleton.to(dtype if quantizer else torch.float32)  # as `freeze` will
        if quantizer:
            with torch.device("meta"):
                quantizer.preprocess_model(skeleton, device_map=None)
        sizes = {
            name: x.numel() * (quantizer.param_element_size(skeleton, name, x) if quantizer else x.element_size())
            for name, x in skeleton.named_parameters()
        }
        parts = dict(_parts(skeleton, set(skeleton._no_split_modules or ())))
        layers = {
            name: sum(sizes.get(each, 0) for each, _ in module.named_parameters(name))
            for name, module in parts.items()
            if module is not None
        }
        head = skeleton.get_output_embeddings()
        copy = 0 if head is None or head.weight.dtype == torch.float32 else 4 * head.weight.numel()  # in fp32
        fixed = sum(sizes.values()) - sum(layers.values()) + copy
        rooms = self._rooms(sum(sizes.values()) + copy)
        main = next(iter(rooms))
        rooms[main] -= fixed
        if sum(layers.values()) <= rooms[main] or not layers:
            return {"": main}
        places = _fill(layers, rooms)
        if _HOST.intersection(places.values()) - {main}:
            if quantizer:
                raise TeacherCacheError(
                    f"The quantised weights take {decimal(int(fixed + sum(layers.values())))}, which does not fit, and "
                    "they cannot be streamed. Give a higher --max-memory, or use the unquantised checkpoint, which can."
                )
            rooms[main] -= max(layers.values())  # for the one that is running
            places = _fill(layers, rooms)
        announce(_describe(places, layers, main, int(fixed)))
        return dict.fromkeys(parts, main) | places

    def _rooms(self, needed: float) -> dict[Place, float]:
        """The bytes of weights that each place may hold, the model's own device first."""
        devices = [self.device]
        if self.device.type == "cuda":
            if self.where in ("auto", "cuda") and launched().ranks == 1:
                devices = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
            devices.append(torch.device("cpu"))
        rooms: dict[Place, float] = {}
        for device in devices:
            sharing = 1 if device.type == "cuda" else int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
            free = free_bytes(device) / sharing
            room = min(size_in_bytes(self.max_memory), free) if self.max_memory else WEIGHTS_SHARE * free
            rooms[device.index or 0 if device.type == "cuda" else device.type] = room
            if room >= needed:  # asking a GPU for its free memory takes some of it
                break
        return rooms


def is_spread(model: nn.Module) -> bool:
    """Whether accelerate moves the model's weights or activations."""
    return len(set(getattr(model, "hf_device_map", {}).values())) > 1


def pass_tokens(model: PreTrainedModel) -> int:
    """Tokens in a pass. Streamed weights are read once for each pass, so a larger one spreads that cost."""
    usual = token_budget(model.device)
    streamed = sum(x.nbytes for x in model.parameters() if x.is_meta)
    if streamed and model.device.type == "cuda":  # which is halved until it fits
        return LARGEST_PASS * usual
    # A host gives no error when it runs out, so the activations may take only an eighth of the memory that was saved.
    token = 16 * model.get_output_embeddings().weight.shape[1] * model.dtype.itemsize
    return min(max(streamed // 8 // token, usual), LARGEST_PASS * usual)


def _parts(module: nn.Module, kinds: set[str], prefix: str = "") -> Iterator[tuple[str, nn.Module | None]]:
    """Divide a model into its layers, and with None the largest parts that hold no layer."""
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + name, None
    for name, child in module.named_children():
        if type(child).__name__ in kinds and isinstance(module, nn.ModuleList):
            yield prefix + name, child
        elif any(type(x).__name__ in kinds for x in child.modules()):
            yield from _parts(child, kinds, f"{prefix}{name}.")
        else:
            yield prefix + name, None


def _fill(layers: Mapping[str, float], rooms: Mapping[Place, float]) -> dict[str, Place]:
    """Fill the places in turn. The last layers come first, since a vision tower, which never runs, precedes them."""
    left = dict(rooms)
    places = {}
    for name, size in reversed(list(layers.items())):
        places[name] = next((place for place, room in left.items() if size <= room), "disk")
        left[places[name]] = left.get(places[name], 0) - size
    return places


def _describe(places: Mapping[str, Place], layers: Mapping[str, float], main: Place, fixed: int) -> str:
    def phrase(place: Place) -> str:
        sizes = [layers[name] for name in places if places[name] == place]
        where = f"cuda:{place}" if isinstance(place, int) else place
        how = "streamed from" if place in _HOST - {main} else "on"
        return f"{count(len(sizes), 'layer')} ({decimal(int(sum(sizes)))}) {how} {where}"

    where = ", ".join(map(phrase, dict.fromkeys(places.values())))
    return f"Weights: {where}. The embeddings and the head ({decimal(fixed)}) always stay on the device."
