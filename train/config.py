"""The options of a run. The defaults are those of Yamakoshi et al. (2025)."""

from typing import Literal

from pydantic import Field

from teachercache.config import DEFAULT_TEACHER, LOCAL_COPY_GB, ModelOptions, Seed, TextOptions
from teachercache.evaluate.config import BenchmarkOptions
from teachercache.options import Location, Locations, Options


class LossConfig(Options):
    """The loss: CE + alpha-logits · T² · KL + alpha-attention · attention loss"""

    kd: Literal["none", "logits", "attention", "both"] = Field("logits", description="What to distil.")
    alpha_logits: float = Field(10.0, ge=0, description="The weight of the forward KL.")
    alpha_attention: float = Field(1.0, ge=0, description="The weight of the attention loss.")
    temperature: float = Field(1.0, gt=0, description="T, which divides both models' logits in the KL.")
    tail: Literal["auto", "exact", "sampled", "bucket", "drop"] = Field(
        "auto", description="The target outside the top k. auto is the best on hand; drop renormalises the top k."
    )
    kl_average: Literal["tokens", "sentences"] = Field(
        "tokens", description="Average the KL over the step's tokens, or first within each sentence as the paper does."
    )
    attention_scale: Literal["sum", "mean"] = Field(
        "sum", description="Sum over heads and cells as the paper's code does, or average as its text says."
    )
    layer_map: str = Field("spread", description="spread, or STUDENT:TEACHER pairs of layers, as in 0:5,1:11.")
    head_map: str = Field("pool", description="pool, mean, similar, or STUDENT:TEACHER pairs, as in 0:3,1:7.")

    @property
    def uses_logits(self) -> bool:
        return self.kd in ("logits", "both")

    @property
    def uses_attention(self) -> bool:
        return self.kd in ("attention", "both")


class _Hidden(Options):
    """Hidden states"""

    alpha_hidden: float = Field(
        0.0, ge=0, description="The weight of the last hidden state's loss. Needs an exact cache."
    )


class _Inputs(Options):
    """The data and the student"""

    from_cache: Location | None = Field(None, description="Train from this cache.")
    corpus: Locations | None = Field(None, description="Train on this text, with a live teacher. May be repeated.")
    teacher: Location | None = Field(None, description=f"With --corpus. Default: {DEFAULT_TEACHER}.")
    sentences: int | None = Field(None, ge=1, description="Use this many. A smaller subset is part of a larger one.")
    student: Location | None = Field(
        None, description="tiny, a Hub id, a folder or a config's JSON file. Default: the teacher's architecture."
    )
    pretrained: bool = Field(False, description="Start from the student's weights instead of fresh ones.")
    local_copy: Location | None = Field(None, description="Keep what is read of a remote cache in this folder.")
    local_copy_gb: float = Field(LOCAL_COPY_GB, gt=0, description="The most that the local copy may take.")
    name: str | None = Field(None, description="The run's name. Default: made from its options and inputs.")


class _Schedule(Options):
    """Optimisation"""

    steps: int | None = Field(None, ge=1, description="How many steps to train.")
    epochs: int | None = Field(None, ge=1, description="How many epochs to train. Default: one.")
    batch_size: int = Field(32, ge=1, description="Sentences in a step, over all ranks.")
    lr: float = Field(2e-4, ge=0, description="AdamW's learning rate, constant after the warm-up.")
    warmup: float = Field(0.01, ge=0, le=1, description="The share of the steps over which the rate rises from 0.")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float | None = Field(None, gt=0, description="Clip the gradient to this norm.")
    dropout: float | None = Field(None, ge=0, lt=1, description="Every dropout rate. Default: the student's own.")
    seed: Seed = Field(0, description="Fixes the fresh weights, the order and the dropout.")
    precision: Literal["auto", "fp32", "bf16"] = Field("auto", description="auto is bf16 where the hardware has it.")
    micro_batch_tokens: int | None = Field(
        None, ge=1, description="Tokens in a forward pass. Lower it to save memory. Default: 1024; 8192 on CUDA."
    )
    graphs: bool = Field(True, description="On CUDA, replay each small pass as a graph.")


class _Progress(Options):
    """Validation and checkpoints"""

    validation: Location | None = Field(None, description="Held-out text, or a cache of it, which adds its targets.")
    validation_sentences: int = Field(2000, ge=1, description="Validate on a fixed sample of at most this many.")
    validate_every: int | None = Field(None, ge=1, description="In steps. Default: a tenth of the run, at most 1000.")
    patience: int | None = Field(None, ge=1, description="Stop after this many validations without a new best.")
    checkpoint_every: int | None = Field(None, ge=1, description="In steps. Default: every ten minutes.")


class _Curves(BenchmarkOptions):
    """Minimal pairs"""

    eval_every: int | None = Field(None, ge=1, description="Score them every N steps. Default: a tenth of the run.")
    eval_limit: int = Field(20, ge=1, description="Score the first N pairs of each task.")


class TrainConfig(ModelOptions, TextOptions, _Curves, _Progress, _Schedule, _Hidden, LossConfig, _Inputs):
    """Everything that `tc train` takes but the results folder."""
