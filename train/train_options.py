"""The options of a run. A fresh student's defaults are those of Yamakoshi et al. (2025)."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from teachercache.cache.build_options import LOCAL_COPY_GB
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import BenchmarkOptions
from teachercache.model.model_options import DEFAULT_TEACHER, ModelOptions, TeacherMemoryOptions
from teachercache.options import Location, Locations, Options, Role, Seed, option
from teachercache.text.text_options import TextOptions

# One location stays a string, as programs and queries read it.
OneOrMore = Annotated[
    Location | list[Location] | None,
    BeforeValidator(lambda x: x[0] if isinstance(x, list | tuple) and len(x) == 1 else x),
]


class LossConfig(Options):
    """The loss: alpha-ce · CE + alpha-logits · T² · divergence + alpha-attention · attention loss"""

    kd: Literal["none", "logits", "attention", "both"] = option("logits", "What to distil.", Role.STEP_TIME)
    alpha_ce: float = option(1.0, "The weight of the cross-entropy. 0 gives pure distillation.", ge=0)
    alpha_logits: float = option(10.0, "The weight of the divergence.", Role.LOGITS, ge=0)
    divergence: Literal["forward", "reverse", "jsd"] = option(
        "forward",
        "The forward KL, the reverse KL or Jensen-Shannon. The last two need an exact cache or a live teacher.",
        Role.LOGITS | Role.STEP_TIME,
    )
    alpha_attention: float = option(1.0, "The weight of the attention loss.", Role.ATTENTION, ge=0)
    temperature: float = option(1.0, "T, which divides both models' logits in the KL.", Role.LOGITS, gt=0)
    tail: Literal["auto", "exact", "smooth", "sampled", "bucket", "drop"] = option(
        "auto",
        "How to treat tokens outside the top k. auto picks the fastest way that is faithful for the run's epochs.",
        Role.LOGITS | Role.STEP_TIME,
    )
    sampled_softmax: int | None = option(
        None,
        "Run the student's head only on the tokens that the targets name and about N others, such as 2048. Much "
        "faster for a small student; the training losses are then estimates.",
        Role.STEP_TIME,
        ge=64,
    )
    kl_average: Literal["tokens", "sentences"] = option(
        "tokens", "Average the KL over the step's tokens, or first within each row as the paper does.", Role.LOGITS
    )
    attention_scale: Literal["sum", "mean"] = option(
        "sum", "Sum over heads and weights as the paper's code does, or average as its text says.", Role.ATTENTION
    )
    layer_map: str = option("spread", "spread, or STUDENT:TEACHER pairs of layers, as in 0:5,1:11.", Role.ATTENTION)
    head_map: str = option("pool", "pool, mean, similar, or STUDENT:TEACHER pairs, as in 0:3,1:7.", Role.ATTENTION)

    @property
    def uses_logits(self) -> bool:
        return self.kd in ("logits", "both")

    @property
    def uses_attention(self) -> bool:
        return self.kd in ("attention", "both")

    @property
    def distils(self) -> bool:
        """Whether the teacher's logits or attention have any weight in the loss."""
        return (self.uses_logits and self.alpha_logits > 0) or (self.uses_attention and self.alpha_attention > 0)

    def check_sampled_softmax(self) -> None:
        if self.sampled_softmax and self.uses_logits and self.temperature != 1:
            raise TeacherCacheError("--sampled-softmax weighs its sample for temperature 1. Leave out --temperature.")

    def check_divergence(self, exact: bool, targets: str) -> None:
        """Refuse a divergence that needs the whole distribution, unless the targets, as named, are `exact`."""
        if not self.uses_logits or self.divergence == "forward":
            return
        needs = f"--divergence {self.divergence} needs the teacher's probability of every token"
        if self.tail not in ("auto", "exact"):
            raise TeacherCacheError(f"{needs}, and --tail {self.tail} uses only a few. Leave out --tail.")
        if not exact:
            raise TeacherCacheError(
                f"{needs}, and {targets} has only a few exactly. Build the cache with --exact, train from --corpus "
                "with a live teacher, or use --divergence forward."
            )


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
    max_grad_norm: float | None = option(None, "Clip the gradient to this norm. Trained weights default to 1.", gt=0)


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
