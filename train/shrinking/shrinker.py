"""Cuts a smaller model from a larger one, and writes it to a folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from teachercache.batches.batch import Batch, collate
from teachercache.batches.ragged import TokenSequence
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource, find_model
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint, weights_fingerprint
from teachercache.model.loading import check_fit, load_model, public_name
from teachercache.model.model_files import load_as_served, save_model
from teachercache.model.text_settings import layout_of
from teachercache.model.weights.placement import Placement
from teachercache.runtime.devices import choose_device, token_budget
from teachercache.runtime.files import remove
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import count, say
from teachercache.storage.work import NEW_FOLDER, Inputs, OutFolder, check_same_inputs
from teachercache.text.sequences import read_sequences
from teachercache.train.shrinking.anatomy import find_anatomy
from teachercache.train.shrinking.layer_search import LayerProbe, choose_layers
from teachercache.train.shrinking.refitting import Refitter, remove_cut_parts
from teachercache.train.shrinking.shapes import StudentShape, plan_shape
from teachercache.train.shrinking.shrink_options import ShrinkConfig

MIN_WINDOW = 128  # tokens. A narrower one would leave the model too little context


@dataclass(frozen=True)
class ShrinkResult:
    folder: str
    teacher_parameters: int
    parameters: int
    layers: tuple[int, ...]  # the teacher's layers that were kept, from 0
    mlp: int | None  # None, like `heads`, where only whole layers can be cut
    heads: int | None
    kl: float  # from the teacher, in nats per token, on text that was not used for the cut
    calibration_tokens: int


def shrink(
    model: str | Path,
    corpus: str | Path | Sequence[str | Path],
    out: str | Path,
    config: ShrinkConfig,
    results: str | Path = "results",
) -> ShrinkResult:
    """Cut layers, neurons and heads from a model by their importance on a corpus. The same call again resumes."""
    source = find_model(str(model), results, config.revision, config.allow_pickle)
    shape = plan_shape(source.config, config)
    placement = Placement(choose_device(config.device), config.max_memory)
    OutFolder(out, "shrink").check_usable(results)
    layout = layout_of(source, config)
    locations = [corpus] if isinstance(corpus, str | Path) else corpus
    tokens = config.calibration_tokens
    wanted = tokens * 17 // 16
    if config.long_rows == "cut":  # a row's size in the file then says nothing of its tokens
        text = read_sequences(locations, layout, max(wanted // 4, 2), config.seed, config.skip)
    else:
        text = read_sequences(locations, layout, seed=config.seed, skip=config.skip, tokens=wanted)
    check_fit(source.config, "model", text.longest, text.largest_id)
    teacher = source.load()
    # The record is shared with the model, so it has the template's text in place of its path.
    options = config.identity() | {"chat_template": layout.options.chat_template}
    identity = [config_fingerprint(source.name, source.revision), weights_fingerprint(teacher)]
    tokenizer = fingerprint([tokenizer_fingerprint(source.tokenizer), source.tokenizer.chat_template])
    inputs = Inputs(options, {"the model": identity, "its tokenizer": tokenizer, "the corpus": text.fingerprint})
    return cut_model(teacher, source, shape, text.read(0, len(text)), Path(out), inputs, placement, tokens)[1]


@torch.no_grad()
def cut_model(
    model: PreTrainedModel,
    source: ModelSource,
    shape: StudentShape,
    sequences: Sequence[TokenSequence],
    out: Path,
    inputs: Inputs,
    placement: Placement,
    tokens: int | None = None,
) -> tuple[PreTrainedModel, ShrinkResult]:
    """Cut a model, which is used up, and publish it in `out`, unless that holds the cut of these `inputs` already.

    It is fitted on about `tokens` of the sequences, by default all but those held out. The cut is saved in the
    checkpoint's dtype, and returned in fp32 on the device with the values that were saved.
    """
    device = placement.device
    folder = OutFolder(out, "shrink")
    search = folder.path.resolve().with_name(f".{folder.path.resolve().name}.search")
    with folder.locked():
        if record := folder.record():
            check_same_inputs(str(folder.path), ShrinkConfig, Inputs(**record["inputs"]), inputs, NEW_FOLDER)
            say(f"{folder.path} already holds this cut.")
            student = load_model(str(folder.path), dtype=torch.float32).to(device)
        else:
            fitting, ranking, held_out = _divide(sequences, tokens, device)
            tokens = sum(batch.input_ids.numel() for batch in fitting)
            anatomy = find_anatomy(source.config)
            if not anatomy:
                say(f"Only whole layers can be cut from a {source.config.model_type} model, and nothing is refitted.")
            say(f"Cutting {public_name(source.name)} to {shape.parameters:,} parameters, on {count(tokens, 'token')}.")
            dtype = source.config.dtype or model.dtype
            probe = LayerProbe(model, device, streamed=not placement.has_room(4 * shape.teacher_parameters))
            teacher = probe.at_targets(held_out, range(len(probe.layers)))
            kept = choose_layers(probe, ranking, shape.layers, inputs, search)
            channels = Refitter(probe, anatomy, fitting).fit(kept, shape) if anatomy else {}
            expected = probe.at_targets(held_out, kept)
            remove_cut_parts(model, shape, kept, channels)

            result: dict[str, Any] = {"teacher_parameters": shape.teacher_parameters, "layers": kept}
            result |= {"mlp": shape.mlp, "heads": shape.heads, "calibration_tokens": tokens}
            record = {"model": public_name(source.name), "inputs": inputs._asdict(), "result": result}
            with folder.publishing(record) as draft:
                save_model(model.to("cpu", dtype), source.tokenizer, draft)
                student = load_as_served(draft, torch.float32)
                probe = LayerProbe(student, device)
                found = probe.at_targets(held_out, range(len(kept)))
                if not (found - expected).norm() <= 0.1 * expected.norm():  # rounding to 16 bits stays well below
                    raise TeacherCacheError(
                        f"A {source.config.model_type} model with only layers {kept} would not load as it was cut: "
                        "what its layers do depends on their places. Choose another model."
                    )
                result["kl"] = probe.packed.head.mean_kls(teacher, [found])[0]
                result["parameters"] = student.num_parameters()
            student.name_or_path = student.config.name_or_path = str(folder.path)  # and not the draft's
        remove(search)
    return student, ShrinkResult(str(folder.path), **record["result"] | {"layers": tuple(record["result"]["layers"])})


def _divide(sequences: Sequence[TokenSequence], tokens: int | None, device: torch.device) -> list[list[Batch]]:
    """The batches to fit on; a 32nd of those, which runs for each layer that might go; and a 16th more to hold out."""
    total = sum(sequence.length for sequence in sequences)
    if total < 2:
        raise TeacherCacheError("The corpus is too short for a cut, which holds out some of it. Give more text.")
    scored, prompts = _windows(sequences, min(tokens * 17 // 16, total) if tokens else total, 17)
    held = max(len(scored) // 17, 1)
    ranking, _ = _windows(scored[:-held], max((tokens or total * 16 // 17) // 32, 256), 8)
    parts = scored[:-held] + prompts, ranking, scored[-held:]
    return [list(collate(part).to(device).split(token_budget(device))) for part in parts]


def _windows(rows: Sequence[TokenSequence], tokens: int, least: int) -> tuple[list[TokenSequence], list[TokenSequence]]:
    """The first `tokens` of the rows, as at least two windows that have a target, and any that have none.

    A row of over a `least`th of the tokens is split, or it alone would decide both the time and the result.
    """
    width = max(tokens // least, MIN_WINDOW)
    if len(rows) == 1:
        width = min(width, (rows[0].length + 1) // 2)
    windows = []
    for start in range(0, max(row.length for row in rows), width):
        for row in (each for each in rows if each.length > start):
            ids = row.arrays["input_ids"]
            mask = row.arrays.get("target_mask", np.arange(row.length) >= row.target_start)
            ids = np.concatenate([ids[:1], ids[start + 1 : start + 1 + width]])  # models use the first as a sink
            windows.append(row._replace(arrays={"input_ids": ids, "target_mask": mask[start : start + width].copy()}))
    windows.sort(key=lambda window: not window.arrays["target_mask"].any())
    for window in windows[:2]:
        if not window.arrays["target_mask"].any():  # there is one short answer, so its prompt has to serve
            window.arrays["target_mask"].fill(True)
    ends = np.cumsum([window.length for window in windows])
    windows = windows[: max(int(np.searchsorted(ends, tokens)) + 1, 2)]
    scored = sum(bool(window.arrays["target_mask"].any()) for window in windows)
    return windows[:scored], windows[scored:]
