"""What a run keeps on disk to go on from: weights, the optimiser's moments and a few numbers. No pickle.

    checkpoints/step-N/   all that resuming after step N needs. The last two are kept, in case one is damaged
    checkpoints/best-N/   the best model so far
    model/                the result, once the run has ended
    earlier/step-N/       the result and the numbers of the run as it ended at step N, if it was then extended

Each folder is renamed into place, and older ones go only after that. One rank writes whole tensors, and sharded ranks
write their slices through torch's distributed checkpoints, whose reader takes either into any number of ranks.
"""

import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed import checkpoint as dcp
from transformers import PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError, gist
from teachercache.model.model_files import load_as_served
from teachercache.runtime.files import remove, staged
from teachercache.runtime.launch import on_main_rank
from teachercache.runtime.ranks import own_slice, sliced_like
from teachercache.runtime.terminal import announce
from teachercache.storage.migrations import read_checkpoint_fields
from teachercache.storage.work import DamagedWorkError, read_record, write_record
from teachercache.train.run.trainer import DivergedError, Trainer
from teachercache.train.students.saving import gather_weights, has_lora, save_rounded, save_student, saved_weights

FORMAT_VERSION = 3
STATE = "state.json"


@dataclass
class State:
    """How far a run has got. The order of the data, the dropout and the learning rate all follow from `step`."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    stale: int = 0  # validations since the best
    backoffs: int = 0  # how often the guard has lowered the rate
    restarted: int = 0  # the step at which it last did

    @property
    def published_step(self) -> int:
        return self.step if self.best_step is None else self.best_step


class Checkpoints:
    """Every rank calls each method, since a sharded student needs them all."""

    def __init__(self, run_folder: Path, trainer: Trainer, tokenizer: PreTrainedTokenizerBase) -> None:
        self._root = run_folder / "checkpoints"
        self._result = run_folder / "model"
        self._earlier = run_folder / "earlier"
        self._model = trainer.student.model
        self._optimizer = trainer.optimizer
        self._tokenizer = tokenizer
        self._parameters = trainer.parameters
        self._ranks = trainer.ranks
        self._sharded = trainer.engine.sharded
        self._kept: list[State] = []  # of the checkpoints, oldest first

    def restore(self, extended_from: int = 0) -> State:
        """Load the newest sound checkpoint. Without one, an extension starts from the model that was published."""
        folders = sorted(self._root.glob("step-" + "[0-9]" * 9))
        while folders:
            try:
                folder = folders.pop()
                state = _read_state(folder)
                if state.best_step is not None:
                    self._check_best(state.best_step)
                self._optimizer.restore(read_into(folder, self._tensors()))
            except DamagedWorkError as error:
                then = f"Going back to {folders[-1].name}" if folders else f"Starting again at step {extended_from + 1}"
                announce(f"Warning: {error}. {then}.")
            else:
                self._kept = [replace(state)]
                return state
        return self._restore_earlier(extended_from) if extended_from else State()

    def save(self, state: State) -> None:
        self._check_finite(state)
        is_main = self._ranks.is_main
        with staged(self._folder("step", state.step)) if is_main else nullcontext(Path()) as draft:
            if is_main:
                draft.mkdir()
            if self._sharded:
                # torch's default writer would store pickles.
                writer = dcp.HuggingFaceStorageWriter(str(self._ranks.gather(draft)[0]), save_distributed=True)
                with _own_errors():
                    dcp.save(self._tensors() | self._optimizer.moments(), storage_writer=writer)
            elif is_main:
                safetensors.torch.save_file(self._tensors(), draft / "weights.safetensors")
                safetensors.torch.save_file(self._optimizer.moments(), draft / "optimizer.safetensors")
            if is_main:
                seal(draft, asdict(state))
        self._kept = [*self._kept[-1:], replace(state)]
        self._prune(state)

    def save_best(self, state: State) -> None:
        self._save_model(self._folder("best", state.step), state)
        self._prune(state)

    def go_back_to_best(self, state: State) -> None:
        """Load the best model so far, and start the optimiser afresh."""
        self._ranks.wait()
        self._load_weights(self._folder("best", state.published_step))
        for moment in self._optimizer.moments().values():
            moment.zero_()

    def publish(self, state: State, dtype: str = "fp32") -> None:
        """Put the best model, or without validation the last, in `model/`."""
        if state.best_step is None:
            self._save_model(self._folder("best", state.step), state)
        self._publish_copy(state.published_step, dtype)

    @on_main_rank
    def keep_result(self, state: State) -> None:
        """Copy a finished run's model aside, for an extension to start from."""
        self.clear()  # of a run that was killed just as it finished
        with staged(self._earlier / f"step-{state.step}") as draft:
            shutil.copytree(self._result, draft / "model")
            seal(draft, asdict(state))

    @on_main_rank
    def clear(self) -> None:
        remove(self._root)

    @on_main_rank
    def _publish_copy(self, step: int, dtype: str) -> None:
        """Copy a best model: until the run is marked finished, a resume needs the original."""
        try:
            self._check_best(step)
        except DamagedWorkError as error:
            raise TeacherCacheError(f"{error}. Run the same command again, which trains it anew.") from None
        with staged(self._result) as draft:
            if dtype == "fp32":
                shutil.copytree(self._folder("best", step), draft, ignore=shutil.ignore_patterns(STATE))
            else:
                save_rounded(self._folder("best", step), dtype, self._tokenizer, draft)
            if not hasattr(self._model, "gguf"):  # which llama.cpp runs instead
                load_as_served(draft)

    def _check_best(self, step: int) -> None:
        folder = self._folder("best", step)
        unrecorded = not (folder / STATE).exists() and any(folder.glob("*.safetensors"))
        if not unrecorded:  # a model with no record is taken as it is
            unseal(folder)

    def _restore_earlier(self, step: int) -> State:
        folder = self._earlier / f"step-{step}"
        try:
            state = _read_state(folder)
        except DamagedWorkError as error:
            raise TeacherCacheError(
                f"{error}. The extension starts from {folder}. Restore that, or start a run of another --name with "
                f"--student {self._result}."
            ) from None
        self._load_weights(folder / "model")
        if state.best_step is not None:
            self._copy_as_best(folder / "model", state.best_step)
        self._kept = [replace(state)]
        return state

    def _load_weights(self, model: Path) -> None:
        weights = saved_weights(model)
        for name, tensor in self._tensors().items():
            if name in weights:  # the map of --alpha-hidden is no part of a model
                tensor.copy_(sliced_like(tensor, weights[name]))

    @on_main_rank
    def _copy_as_best(self, model: Path, step: int) -> None:
        with staged(self._folder("best", step)) as draft:
            shutil.copytree(model, draft)
            seal(draft, {})

    def _save_model(self, folder: Path, state: State) -> None:
        self._check_finite(state)
        weights = gather_weights(self._model) if self._sharded or has_lora(self._model) else None
        if self._ranks.is_main:
            with staged(folder) as draft:
                save_student(self._model, weights, self._tokenizer, draft)
                seal(draft, {})

    @on_main_rank
    def _prune(self, state: State) -> None:
        """Remove all but the last two checkpoints, the best model, and the best as of each of those."""
        best = {self._folder("best", each.best_step) for each in (*self._kept, state) if each.best_step is not None}
        for folder in set(self._root.iterdir()) - best - {self._folder("step", each.step) for each in self._kept}:
            remove(folder)

    def _tensors(self) -> dict[str, torch.Tensor]:
        """All that is saved of the student. Tied weights come once, under their first name, and frozen ones never."""
        names = dict(self._model.named_buffers())
        buffers = {name: tensor for name, tensor in self._model.state_dict().items() if name in names}
        return buffers | {name: parameter.detach() for name, parameter in self._parameters.items()}

    def _check_finite(self, state: State) -> None:
        finite = all(own_slice(parameter.detach()).isfinite().all() for parameter in self._parameters.values())
        if not all(self._ranks.gather(finite)):
            raise DivergedError("The weights", state.step)

    def _folder(self, kind: str, step: int) -> Path:
        return self._root / f"{kind}-{step:09d}"


def _read_state(folder: Path) -> State:
    numbers = unseal(folder)
    try:
        state = TypeAdapter(State).validate_python(numbers)
    except ValidationError:
        state = State()
    if numbers.keys() != asdict(state).keys() or state.step != int(folder.name.removeprefix("step-")):
        raise DamagedWorkError(f"{folder / STATE} is damaged: its numbers are not this checkpoint's")
    return state


def seal(folder: Path, numbers: Mapping[str, Any]) -> None:
    """Write the numbers, with the hash of every other file in the folder."""
    write_record(folder / STATE, {"format_version": FORMAT_VERSION, **numbers}, folder)


def unseal(folder: Path) -> dict[str, Any]:
    """Check every file of a folder, and give its numbers."""
    state = read_record(folder / STATE, folder, parse=read_checkpoint_fields)
    version = state.pop("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TeacherCacheError(f"{folder} has format version {version}. Upgrade teachercache to resume it.")
    return state


def read_into(folder: Path, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fill the weights, or this rank's slices of them, and give the optimiser's moments, cut in the same way."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    try:
        stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    except SafetensorError as error:
        raise DamagedWorkError(f"{folder} is damaged: {gist(error)}") from None
    moments = {}
    for key in stored.keys() - weights.keys():
        name, _, moment = key.rpartition("/")
        if name not in weights or moment not in ("step", "exp_avg", "exp_avg_sq", "momentum"):
            raise DamagedWorkError(f"{folder} is damaged: its tensor {key!r} is not the student's")
        moments[key] = torch.zeros(()) if moment == "step" else torch.zeros_like(weights[name])
    # A run that began with frozen embeddings goes on from their values.
    tensors = {key: x for key, x in weights.items() if key in stored or "trainable_tokens" not in key} | moments
    if wrong := [key for key, tensor in tensors.items() if key not in stored or stored[key].size != tensor.shape]:
        raise DamagedWorkError(f"{folder} is damaged: its tensor {wrong[0]!r} is missing or misshapen")
    if not moments:
        raise DamagedWorkError(f"{folder} is damaged: it lacks the optimiser's state")
    with _own_errors(), warnings.catch_warnings(action="ignore"):  # of reading without the other ranks
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return moments


@contextmanager
def _own_errors() -> Iterator[None]:
    """Let a full disk or Ctrl-C through as itself, where torch would wrap it."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
