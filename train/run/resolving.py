"""From the options as given to those that a run uses and stores."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.losses.distillation import term_names
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import has_fast_bf16, token_budget
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import say
from teachercache.train.run.data import Data
from teachercache.train.trackers import check_installed
from teachercache.train.train_options import ResolvedConfig, TrainConfig

# The defaults of a student that starts from trained weights. Adam's first steps move every weight by the whole rate,
# however small its gradient, which throws such a student far from where it was. So the warm-up has a least length.
PRETRAINED: dict[str, Any] = {
    "schedule": "linear",
    "warmup": 0.05,
    "warmup_steps": 40,
    "max_grad_norm": 1.0,
    "validate_on_start": True,
}

# On a CPU, a narrower student's bf16 matmuls take less time than compiling a kernel for each new shape does.
BF16_WIDTH = 256


def with_student_defaults(config: TrainConfig) -> TrainConfig:
    """Settle the options that follow from whether the student has weights. A fresh one keeps the paper's recipe."""
    pretrained = config.pretrained
    if pretrained is None:
        path = Path(config.student or "").expanduser()
        weights = any(path.glob("*.safetensors")) or any(path.glob("*.bin"))
        pretrained = config.student not in (None, "tiny") and (weights or not path.exists())
    defaults = PRETRAINED if pretrained else {"validate_on_start": False}
    settled = {name: value for name, value in defaults.items() if not config.given(name)}
    if config.given("warmup"):  # which is then the whole of it
        settled.pop("warmup_steps", None)
    if config.max_grad_norm == 0:
        settled["max_grad_norm"] = None
    return config.model_copy(update=settled | {"pretrained": pretrained})


def check_together(config: TrainConfig) -> None:
    """Refuse options that contradict one another, before anything is loaded."""
    config = with_student_defaults(config)
    if bool(config.from_cache) == bool(config.corpus):
        raise TeacherCacheError("Give either --from-cache CACHE or --corpus FILE, and not both.")
    if config.steps and config.epochs:
        raise TeacherCacheError("Give --steps or --epochs, and not both.")
    if not (config.alpha_ce or config.distils or config.alpha_hidden):
        raise TeacherCacheError(
            f"With --alpha-ce 0 and --kd {config.kd}, no term of the loss has any weight. "
            "Raise --alpha-ce, or use --kd logits with --alpha-logits above 0."
        )
    if config.given("cooldown") and config.schedule != "wsd":
        raise TeacherCacheError(
            f"--cooldown {config.cooldown} has no effect on --schedule {config.schedule}. Add --schedule wsd."
        )
    config.check_sampled_softmax()
    check_installed(config.tracker)
    if not (config.validation or config.validate_on_start) and (config.patience or config.validate_every):
        raise TeacherCacheError("--patience and --validate-every need held-out text. Give it with --validation.")
    if config.eval_every and not _scores_pairs(config):
        raise TeacherCacheError("--eval-every needs pairs to score. Give --blimp, --zorro, --linzen or --pairs.")
    if config.retokenize and not (config.student and config.pretrained):
        raise TeacherCacheError("--retokenize converts a trained model. Give one with --student.")
    if config.lora or config.freeze_embeddings:
        freezes = "--lora" if config.lora else "--freeze-embeddings"
        if not config.pretrained:
            raise TeacherCacheError(
                f"{freezes} freezes the student's weights, so they must be trained ones. "
                "Give a --student that has some, or add --pretrained."
            )
        if config.retokenize:
            raise TeacherCacheError(
                f"--retokenize makes new embeddings, which {freezes} would freeze. Leave out {freezes}."
            )
    if config.lora and not find_spec("peft"):
        raise TeacherCacheError("--lora needs peft. Install it with: pip install 'teachercache[peft]'")
    if config.fsdp and launched().ranks == 1:
        say("--fsdp has no effect on one rank. Start several with torchrun.")
    if config.student == "tiny" and config.pretrained:
        raise TeacherCacheError("The tiny student has no weights to start from. Leave out --pretrained.")
    if config.corpus is not None and config.uses_logits and config.tail not in ("auto", "exact"):
        raise TeacherCacheError(f"A live teacher is exact. For --tail {config.tail}, train from a cache.")


def resolve(data: Data, student: PackedModel) -> ResolvedConfig:
    """Fill in each option whose default depends on the data or the hardware."""
    config = data.config
    device = data.ranks.device
    steps = config.steps or (config.epochs or 1) * math.ceil(data.train.size / config.batch_size)
    tenth = math.ceil(steps / 10)
    validate_every = config.validate_every or min(tenth, 1000)
    if data.validation and not (config.validation or config.validate_every):
        # Nobody asked for these checks, so they may cost only about a sixth of the run, if that leaves three of them.
        affordable = 2 * data.validation.feed.size // config.batch_size
        validate_every = min(max(validate_every, affordable), math.ceil(steps / 3))
    narrow = device.type == "cpu" and student.head.weight.shape[1] < BF16_WIDTH
    fastest = "bf16" if has_fast_bf16(device) and not narrow else "fp32"
    settled = {
        "sentences": data.train.size,
        "steps": steps,
        "validate_every": validate_every if data.validation else None,
        "eval_every": (config.eval_every or tenth) if _scores_pairs(config) else None,
        "precision": fastest if config.precision == "auto" else config.precision,
        "micro_batch_tokens": config.micro_batch_tokens or token_budget(device),
        "device": str(device),
        "cache": data.cache and data.cache.manifest.settings,
    }
    resolved = ResolvedConfig(**config.model_dump() | settled)
    return resolved.model_copy(update={"estimates": _estimated_metrics(resolved, data)})


def _estimated_metrics(config: ResolvedConfig, data: Data) -> list[str]:
    """The metrics that come from a sample: of the teacher's tail, or of the student's vocabulary."""
    sampled_tail = config.uses_logits and "sampled" in data.train.tails(config)
    names = ["loss", "logit_kl"] if sampled_tail else []
    if config.sampled_softmax:
        names = [name for name in term_names(config) if name != "attention_loss"]
    validation = data.validation
    if validation and "sampled" in validation.feed.best_tails:
        terms = ["loss", "logit_kl"] if config.uses_logits else ["logit_kl"]
        names += [f"{validation.prefix}_{name}" for name in terms]
    return names


def _scores_pairs(config: TrainConfig) -> bool:
    return any(source is not None for source in (config.blimp, config.zorro, config.linzen, config.pairs))
