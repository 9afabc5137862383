"""The options of a run. A fresh student's defaults are those of Yamakoshi et al. (2025)."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from teachercache.cache.build_options import LOCAL_COPY_GB
from teachercache.evaluate.eval_options import BenchmarkOptions
from teachercache.losses.loss_options import LossConfig
from teachercache.model.model_options import DEFAULT_TEACHER, ModelOptions, TeacherMemoryOptions
from teachercache.options import Location, Locations, Options, Role, Seed, option
from teachercache.text.text_options import TextOptions

# One location stays a string, as programs and queries read it.
OneOrMore = Annotated[
    Location | list[Location] | None,
    BeforeValidator(lambda x: x[0] if isinstance(x, list | tuple) and len(x) == 1 else x),
]


class HiddenOptions(Options):
    """Hidden states"""

    alpha_hidden: float = option(0.0, "The weight of the last hidden state's loss. Needs an exact cache.", ge=0)


class _Inputs(Options):
    """The data and the student"""

    from_cache: OneOrMore = option(None, "Train from this cache. Repeatable.", Role.DATA | Role.STEP_TIME)
    mix: str | None = option(None, "The caches' shares of the rows, as in 3,1. Default: an epoch has each row once.")
    corpus: Locations | None = option(None, "Train on this text, with a live teacher. Repeatable.", Role.DATA)
    teacher: Location | None = option(None, f"With --corpus. Default: {DEFAULT_TEACHER}.", Role.MODEL)
    sentences: int | None = option(None, "Train on N rows. A larger N keeps the rows that a smaller one uses.", ge=1)
    student: Location | None = option(
        None,
        "tiny, a Hub id, a folder, a run or a config's JSON file. Default: the teacher's architecture.",
        Role.MODEL | Role.STEP_TIME,
    )
    pretrained: bool | None = option(
        None, "Start from the student's weights, or from fresh ones. Default: its own, if --student has any."
    )
    retokenize: bool = option(False, "Give a pretrained student that has another tokenizer the teacher's.")
    lora: int | None = option(
        None,
        "Train LoRA adapters of this rank on a pretrained student, and publish it merged.",
        Role.STEP_TIME,
        ge=1,
    )
    freeze_embeddings: bool = option(
        False, "Leave a pretrained student's token embeddings and head as they are.", Role.STEP_TIME
    )
    local_copy: Location | None = option(
        None, "Keep what is read of a remote cache in this folder.", Role.DATA | Role.RUNTIME
    )
    local_copy_gb: float = option(LOCAL_COPY_GB, "The most that the local copy may take.", Role.RUNTIME, gt=0)
    name: str | None = option(None, "The run's name. Default: made from its options and inputs.", Role.RUNTIME)


class OptimizerOptions(Options):
    """Optimisation"""

    optimizer: Literal["adamw", "muon"] = option(
        "adamw", "muon trains the hidden matrices with Muon, and the rest with AdamW.", Role.STEP_TIME
    )
    lr: float = option(2e-4, "The learning rate at its peak.", ge=0)
    schedule: Literal["constant", "cosine", "linear", "wsd"] = option(
        "constant",
        "The rate after the warm-up. wsd holds it, then lowers it linearly to 0. Trained weights default to linear.",
    )
    warmup: float = option(
        0.01, "The share of the steps over which the rate rises from 0. Trained weights default to 0.05.", ge=0, le=1
    )
    warmup_steps: int = option(
        0, "The rate rises no faster than over this many steps. Trained weights default to 40.", ge=0
    )
    cooldown: float = option(0.2, "The share of the steps over which wsd lowers the rate.", gt=0, le=1)
    weight_decay: float = option(0.01, "The decoupled weight decay.", ge=0)
    weight_decay_on: Literal["all", "matrices"] = option(
        "all", "Which weights decay. matrices spares norms and biases."
    )
    max_grad_norm: float | None = option(
        None, "Clip the gradient to this norm, or with 0 not at all. Trained weights default to 1.", ge=0
    )


class _Schedule(Options):
    """Optimisation"""

    steps: int | None = option(None, "How many steps to train.", ge=1)
    epochs: int | None = option(None, "How many epochs to train. Default: one.", Role.READING, ge=1)
    extend: bool = option(False, "Train a finished run further, to a larger total of steps or epochs.", Role.RUNTIME)
    batch_size: int = option(32, "Rows in a step, over all ranks.", Role.STEP_TIME, ge=1)
    dropout: float | None = option(None, "Every dropout rate. Default: the student's own.", ge=0, lt=1)
    seed: Seed = option(0, "Fixes the fresh weights, the order and the dropout.")
    precision: Literal["auto", "fp32", "bf16"] = option(
        "auto",
        "auto is bf16 where the hardware has it, but fp32 for a student as small as tiny on a CPU.",
        Role.STEP_TIME,
    )
    micro_batch_tokens: int | None = option(
        None, "Tokens in a forward pass. It halves if memory runs out. Default: 1024; 8192 on CUDA.", Role.RUNTIME, ge=1
    )
    gradient_checkpointing: bool = option(
        False, "Run each layer again in the backward pass instead of keeping its activations.", Role.RUNTIME
    )
    fsdp: bool = option(False, "Shard the weights and the optimiser over the ranks.", Role.RUNTIME)
    graphs: bool = option(True, "On CUDA, replay each small pass as a graph.", Role.RUNTIME)


class _Progress(Options):
    """Validation and checkpoints"""

    validation: Location | None = option(
        None, "Held-out text, or a cache of it, which adds its targets.", Role.DATA | Role.MONITORING
    )
    validation_sentences: int = option(
        2000, "Validate on a fixed sample of at most this many rows.", Role.MONITORING, ge=1
    )
    validate_every: int | None = option(
        None, "In steps. Default: a tenth of the run, at most 1000.", Role.MONITORING, ge=1
    )
    validate_on_start: bool | None = option(
        None,
        "Guard the student: go back to its start and lower the rate if training harms it, and fail if no step beats "
        "that start. Default: on for trained weights.",
    )
    patience: int | None = option(None, "Stop after this many validations without a new best.", ge=1)
    checkpoint_every: int | None = option(None, "In steps. Default: every ten minutes.", Role.RUNTIME, ge=1)
    save_dtype: Literal["fp32", "bf16", "fp16"] = option("fp32", "The precision of the published model's weights.")
    tracker: Literal["tensorboard", "wandb", "mlflow"] | None = option(
        None, "Also send the metrics to this tracker.", Role.RUNTIME
    )


class _Curves(BenchmarkOptions):
    """Minimal pairs"""

    eval_every: int | None = option(
        None, "Score them every N steps. Default: a tenth of the run.", Role.MONITORING, ge=1
    )
    eval_limit: int = option(20, "Score a fixed sample of N pairs of each task.", Role.MONITORING, ge=1)


class TrainConfig(
    TeacherMemoryOptions,
    ModelOptions,
    TextOptions,
    _Curves,
    _Progress,
    OptimizerOptions,
    _Schedule,
    HiddenOptions,
    LossConfig,
    _Inputs,
):
    """Everything that `tc train` takes but the results folder."""


class ResolvedConfig(TrainConfig):
    """The options as a run uses and stores them: each default that depends on the data or the hardware is filled in."""

    teacher: str
    pretrained: bool
    sentences: int
    steps: int
    precision: Literal["fp32", "bf16"]
    micro_batch_tokens: int
    cache: dict[str, Any] | None = option(None, "The corpus and the options of the cache, for reports.", Role.READING)
    estimates: list[str] = option([], "The metrics that are estimated from a sample.", Role.READING)
    extended_from: int = option(0, "The step after which the latest extension began.", Role.READING)
