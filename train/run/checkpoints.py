"""What a run keeps on disk to go on from: weights, the optimiser's moments and a few numbers. No pickle.

    checkpoints/step-N/   all that resuming after step N needs
    checkpoints/best-N/   the best model so far
    model/                the result, once the run has ended
    earlier/step-N/       the result and the numbers of the run as it ended at step N, if it was then extended

Each folder is renamed into place, and older ones go only after that.
"""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError, gist
from teachercache.model.loading import load_model, save_model
from teachercache.runtime.devices import DTYPES
from teachercache.runtime.files import remove, staged
from teachercache.runtime.launch import on_main_rank
from teachercache.train.run.step import DivergedError, Learner

FORMAT_VERSION = 1


@dataclass
class State:
    """How far a run has got. The order of the data, the dropout and the learning rate all follow from `step`."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    stale: int = 0  # validations since the best


class Checkpoints:
    def __init__(self, run_folder: Path, learner: Learner, tokenizer: PreTrainedTokenizerBase) -> None:
        self._root, self._result = run_folder / "checkpoints", run_folder / "model"
        self._earlier = run_folder / "earlier"
        self._model, self._optimizer, self._tokenizer = learner.student.model, learner.optimizer, tokenizer
        self._parameters = learner.parameters
        self._saved = State()  # of the newest checkpoint

    def restore(self, extended_from: int = 0) -> State:
        """Load the newest checkpoint. Without one, an extension starts from the model that the run had published."""
        folder = max(self._root.glob("step-*"), default=None)
        if folder is None:
            return self._restore_earlier(extended_from) if extended_from else State()
        try:
            saved = json.loads((folder / "state.json").read_bytes())
            if (version := saved.pop("format_version")) > FORMAT_VERSION:
                raise TeacherCacheError(f"{folder} has format version {version}. Upgrade teachercache to resume it.")
            weights = safetensors.torch.load_file(folder / "weights.safetensors")
            moments = safetensors.torch.load_file(folder / "optimizer.safetensors")
        except (ValueError, FileNotFoundError, SafetensorError) as error:
            raise TeacherCacheError(
                f"{folder} is damaged ({gist(error)}). Restore it, or delete it to start the run again."
            ) from None
        for name, tensor in self._tensors().items():
            tensor.copy_(weights[name])
        self._optimizer.restore(moments)
        self._saved = State(**saved)
        return State(**saved)

    @on_main_rank
    def save(self, state: State) -> None:
        self._check_finite(state)
        with staged(self._folder("step", state.step)) as draft:
            draft.mkdir()
            safetensors.torch.save_file(self._tensors(), draft / "weights.safetensors")
            safetensors.torch.save_file(self._optimizer.moments(), draft / "optimizer.safetensors")
            (draft / "state.json").write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(state)}))
        self._saved = State(**asdict(state))
        self._prune(state)

    @on_main_rank
    def save_best(self, state: State) -> None:
        self._save_model(self._folder("best", state.step), state)
        self._prune(state)

    @on_main_rank
    def publish(self, state: State, dtype: str = "fp32") -> None:
        """Put the best model, or without validation the last, in `model/`."""
        if state.best_step is None and dtype == "fp32":
            self._save_model(self._result, state)
            return
        source = self._folder("best", state.best_step or state.step)
        if state.best_step is None:
            self._save_model(source, state)
        with staged(self._result) as draft:  # a copy: until the run is marked finished, a resume needs the original
            if dtype == "fp32":
                shutil.copytree(source, draft)
            else:
                save_model(_rounded(source, dtype), self._tokenizer, draft)

    @on_main_rank
    def keep_result(self, state: State) -> None:
        """Copy a finished run's model aside, for an extension to start from."""
        self.clear()  # of a run that was killed just as it finished
        with staged(self._earlier / f"step-{state.step}") as draft:
            shutil.copytree(self._result, draft / "model")
            (draft / "state.json").write_text(json.dumps(asdict(state)))

    @on_main_rank
    def clear(self) -> None:
        remove(self._root)

    def _restore_earlier(self, step: int) -> State:
        folder = self._earlier / f"step-{step}"
        try:
            state = State(**json.loads((folder / "state.json").read_bytes()))
        except (ValueError, FileNotFoundError) as error:
            raise TeacherCacheError(
                f"{folder}, which the extension starts from, is damaged ({gist(error)}). Restore it, or start a run "
                f"of another --name with --student {self._result} --pretrained."
            ) from None
        self._model.load_state_dict(load_model(str(folder / "model")).state_dict())
        if state.best_step is not None:
            self._copy_as_best(folder / "model", state.best_step)
        self._saved = State(**asdict(state))
        return state

    @on_main_rank
    def _copy_as_best(self, model: Path, step: int) -> None:
        with staged(self._folder("best", step)) as draft:
            shutil.copytree(model, draft)

    def _save_model(self, folder: Path, state: State) -> None:
        self._check_finite(state)
        with staged(folder) as draft:
            save_model(self._model, self._tokenizer, draft)

    def _prune(self, state: State) -> None:
        """Remove all but the newest checkpoint, the best model, and the best as of that checkpoint."""
        best = [self._folder("best", step) for step in (self._saved.best_step, state.best_step) if step is not None]
        for folder in set(self._root.iterdir()) - {self._folder("step", self._saved.step), *best}:
            remove(folder)

    def _tensors(self) -> dict[str, torch.Tensor]:
        """All that is saved of the student. Tied weights come once, under their first name."""
        names = dict(self._model.named_buffers())
        buffers = {name: tensor for name, tensor in self._model.state_dict().items() if name in names}
        return buffers | {name: parameter.detach() for name, parameter in self._parameters.items()}

    def _check_finite(self, state: State) -> None:
        if not all(parameter.isfinite().all() for parameter in self._model.parameters()):
            raise DivergedError("The weights", state.step)

    def _folder(self, kind: str, step: int) -> Path:
        return self._root / f"{kind}-{step:09d}"


def _rounded(folder: Path, dtype: str) -> PreTrainedModel:
    """Load a model in a lower precision. transformers keeps in fp32 the layers that an architecture needs so."""
    model = load_model(str(folder), dtype=DTYPES[dtype])
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise TeacherCacheError(
            f"--save-dtype {dtype} cannot hold the model's largest weights. Take the model from {folder}, in fp32."
        )
    return model
