"""The options of the loss."""

from typing import Literal

from teachercache.errors import TeacherCacheError
from teachercache.options import Options, Role, option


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
