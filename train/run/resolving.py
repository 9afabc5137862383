"""From the options as given to those that a run uses and stores."""

import math
from importlib.util import find_spec
from typing import Any

import torch

from teachercache.errors import TeacherCacheError
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import has_fast_bf16, token_budget
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import say
from teachercache.train.trackers import check_installed
from teachercache.train.train_options import ResolvedConfig, TrainConfig

# On a CPU, a narrower student's bf16 matmuls take less time than compiling a kernel for each new shape does.
BF16_WIDTH = 256


def check_together(config: TrainConfig) -> None:
    """Refuse options that contradict one another, before anything is loaded."""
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
    if not config.validation and (config.patience or config.validate_every or config.validate_on_start):
        raise TeacherCacheError(
            "--patience, --validate-every and --validate-on-start need held-out text. Give it with --validation."
        )
    if config.eval_every and not _scores_pairs(config):
        raise TeacherCacheError("--eval-every needs pairs to score. Give --blimp, --zorro, --linzen or --pairs.")
    if config.retokenize and not (config.student and config.pretrained):
        raise TeacherCacheError("--retokenize converts a trained model. Give it with --student and --pretrained.")
    if config.lora and not config.pretrained:
        raise TeacherCacheError("--lora freezes the student's weights, so they must be trained ones. Add --pretrained.")
    if config.lora and config.retokenize:
        raise TeacherCacheError("--retokenize makes new embeddings, which --lora would freeze. Leave out --lora.")
    if config.lora and not find_spec("peft"):
        raise TeacherCacheError("--lora needs peft. Install it with: pip install 'teachercache[peft]'")
    if config.fsdp and launched().ranks == 1:
        say("Warning: --fsdp has no effect on one rank. Start several with torchrun.")
    if config.student == "tiny" and config.pretrained:
        raise TeacherCacheError("The tiny student has no weights to start from. Leave out --pretrained.")
    if config.corpus is not None and config.uses_logits and config.tail not in ("auto", "exact"):
        raise TeacherCacheError(f"A live teacher is exact. For --tail {config.tail}, train from a cache.")


def resolve(
    config: TrainConfig, sentences: int, device: torch.device, student: PackedModel | None = None, **known: Any
) -> ResolvedConfig:
    """Fill in each option whose default depends on the data or the hardware."""
    steps = config.steps or (config.epochs or 1) * math.ceil(sentences / config.batch_size)
    narrow = student and device.type == "cpu" and student.head.weight.shape[1] < BF16_WIDTH
    fastest = "bf16" if has_fast_bf16(device) and not narrow else "fp32"
    resolved = {
        "sentences": sentences,
        "steps": steps,
        "validate_every": config.validate_every or min(math.ceil(steps / 10), 1000) if config.validation else None,
        "eval_every": config.eval_every or math.ceil(steps / 10) if _scores_pairs(config) else None,
        "precision": fastest if config.precision == "auto" else config.precision,
        "micro_batch_tokens": config.micro_batch_tokens or token_budget(device),
        "device": str(device),
    }
    return ResolvedConfig(**config.model_dump() | resolved | known)


def _scores_pairs(config: TrainConfig) -> bool:
    return any(source is not None for source in (config.blimp, config.zorro, config.linzen, config.pairs))
