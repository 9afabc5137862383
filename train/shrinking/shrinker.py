"""Cuts a smaller model from a larger one, and writes it to a folder."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource, find_model
from teachercache.model.fingerprints import config_fingerprint, weights_fingerprint
from teachercache.model.loading import load_model, save_model
from teachercache.runtime.devices import choose_device
from teachercache.runtime.terminal import count, say
from teachercache.storage.out_folder import NEW_FOLDER, OutFolder
from teachercache.storage.work import Inputs, check_same_inputs
from teachercache.train.shrinking.anatomy import find_anatomy
from teachercache.train.shrinking.calibration import CalibrationText, read_calibration
from teachercache.train.shrinking.depth import choose_layers, mean_kls
from teachercache.train.shrinking.probing import LayerProbe
from teachercache.train.shrinking.refitting import Refitter
from teachercache.train.shrinking.shapes import StudentShape, plan_shape
from teachercache.train.shrinking.shrink_options import ShrinkConfig
from teachercache.train.shrinking.surgery import fits_config, remove_cut_parts


@dataclass(frozen=True)
class ShrinkResult:
    folder: str
    teacher_parameters: int
    parameters: int
    layers: tuple[int, ...]  # the teacher's layers that were kept, from 0
    mlp: int | None  # None, like `heads`, where only whole layers can be cut
    heads: int | None
    kl: float  # from the teacher, in nats per token, on rows that were not used for the cut
    calibration_tokens: int


@torch.no_grad()
def shrink(
    model: str | Path,
    corpus: str | Path | Sequence[str | Path],
    out: str | Path,
    config: ShrinkConfig,
    results: str | Path = "results",
) -> ShrinkResult:
    """Cut layers, neurons and heads from a model by their importance on a corpus. The same call again does nothing."""
    source, folder = find_model(str(model), results, config.revision, config.allow_pickle), OutFolder(out, "shrink")
    shape, device = plan_shape(source.config, config), choose_device(config.device)
    folder.record()
    text = read_calibration([corpus] if isinstance(corpus, str | Path) else corpus, source, config, device)
    teacher = source.load()
    identity = [config_fingerprint(source.name, source.revision), weights_fingerprint(teacher)]
    inputs = Inputs(config.identity(), {"the model": identity, "the corpus": text.fingerprint})
    with folder.locked():
        if record := folder.record():
            check_same_inputs(str(folder.path), ShrinkConfig, Inputs(**record["inputs"]), inputs, NEW_FOLDER)
            say(f"{folder.path} already holds this cut.")
        else:
            if shape.mlp is None:
                say(f"Only whole layers can be cut from a {source.config.model_type} model, and nothing is refitted.")
            say(f"Cutting {model} to {shape.parameters:,} parameters, on {count(text.tokens, 'token')}.")
            dtype, record = teacher.dtype, {"model": source.name, "inputs": inputs._asdict()}
            with folder.publishing(record) as draft:
                result = _cut(LayerProbe(teacher.float().to(device)), source, shape, text, dtype, draft)
                record["result"] = {name: value for name, value in asdict(result).items() if name != "folder"}
    return ShrinkResult(str(folder.path), **record["result"] | {"layers": tuple(record["result"]["layers"])})


def _cut(
    probe: LayerProbe, source: ModelSource, shape: StudentShape, text: CalibrationText, dtype: torch.dtype, folder: Path
) -> ShrinkResult:
    """Cut the probe's model in place, save it in `dtype`, and score what was saved."""
    model, anatomy = probe.packed.model, find_anatomy(source.config)
    teacher = probe.at_targets(text.held_out, range(len(probe.layers)))
    kept = choose_layers(probe, text.ranking, shape.layers)
    inputs = Refitter(probe, anatomy, text.fitting).fit(kept, shape) if anatomy else {}
    expected = probe.at_targets(text.held_out, kept)
    remove_cut_parts(model, shape, kept, inputs)
    if not fits_config(model):
        raise _placed_layers(source, kept)
    device = model.device
    save_model(model.to("cpu", dtype), source.tokenizer, folder)

    student = LayerProbe(load_model(str(folder), dtype=torch.float32).to(device))
    found = student.at_targets(text.held_out, range(len(kept)))
    if not (found - expected).norm() <= 0.1 * expected.norm():  # rounding to 16 bits stays well below this
        raise _placed_layers(source, kept)
    [kl] = mean_kls(student.packed.head, teacher, [found])
    parameters = student.packed.model.num_parameters()
    return ShrinkResult(
        str(folder), shape.teacher_parameters, parameters, tuple(kept), shape.mlp, shape.heads, kl, text.tokens
    )


def _placed_layers(source: ModelSource, kept: Sequence[int]) -> TeacherCacheError:
    return TeacherCacheError(
        f"A {source.config.model_type} model with only layers {kept} would not load as it was cut: what its layers "
        "do depends on their places. Choose another model."
    )
