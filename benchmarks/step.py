"""Seconds and peak memory of a training step, with GPT-2 small as teacher and student.

Each side runs in a process of its own on the same batches, after one step to warm up.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from processes import apart, peak_bytes

from teachercache.environment import tune_torch
from teachercache.terminal import print_table, say

if TYPE_CHECKING:
    from teachercache import Batch

TEACHER, BATCH_SIZE, PADDED_LENGTH = "openai-community/gpt2", 32, 128


def build(corpus: list[str], cache: Path, steps: int) -> tuple[dict[str, Any], bool]:
    from teachercache import CacheConfig, build_cache
    from teachercache.hardware import choose_device, describe_hardware, has_fast_bf16

    built = build_cache(corpus, cache, CacheConfig(attention=False, limit=(steps + 1) * BATCH_SIZE))
    device = choose_device("auto")
    return describe_hardware(device) | {"tokens a step": built.manifest.tokens // (steps + 1)}, has_fast_bf16(device)


def recipe(cache: Path, steps: int) -> tuple[float, int]:
    """The paper's way in plain PyTorch: rows padded to 128, a live teacher, dense logits."""
    import torch
    from torch.nn import functional as F
    from transformers import AutoModelForCausalLM

    from teachercache import TeacherCache
    from teachercache.hardware import choose_device

    device = choose_device("auto")
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER).to(device)
    student = AutoModelForCausalLM.from_config(teacher.config).to(device).train()
    optimizer = torch.optim.AdamW(student.parameters(), 2e-4)

    def step(_: int, batch: "Batch") -> None:
        real = (torch.arange(PADDED_LENGTH) < batch.lengths[:, None]).to(device)
        batch = batch.to(device)
        ids = torch.zeros_like(real, dtype=torch.int64).masked_scatter(real, batch.input_ids)
        with torch.no_grad():
            log_p = teacher(input_ids=ids, attention_mask=real, use_cache=False).logits[real].log_softmax(-1)
        log_q = student(input_ids=ids, attention_mask=real, use_cache=False).logits[real].log_softmax(-1)
        loss = F.nll_loss(log_q, batch.labels[0]) + 10 * F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return timed(step, TeacherCache.open(cache).loader(BATCH_SIZE, logits=False), steps)


def ours(cache: Path, steps: int, precision: str, onednn: bool = True) -> tuple[float, int]:
    import torch

    from teachercache.train import TrainConfig
    from teachercache.train.data import Data
    from teachercache.train.loop import resolve
    from teachercache.train.ranks import Ranks
    from teachercache.train.step import Learner
    from teachercache.train.student import make_student

    torch.backends.mkldnn.enabled = onednn
    ranks = Ranks("auto")
    data = Data(TrainConfig(from_cache=cache, batch_size=BATCH_SIZE, precision=precision), ranks)
    learner = Learner(make_student(data)[0], config := resolve(data, ranks), ranks)
    return timed(partial(learner.step, feed=data.train), data.train.from_step(0, config), steps)


def timed(step: Callable[[int, "Batch"], object], batches: Any, steps: int) -> tuple[float, int]:
    """Seconds a step, reading included, and the peak resident bytes of the process."""
    batches = iter(batches)
    step(1, next(batches))
    started = time.perf_counter()
    for number in range(2, steps + 2):
        step(number, next(batches))
    return (time.perf_counter() - started) / steps, peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+", help="text to draw the batches from, such as BabyLM's *.train")
    parser.add_argument("--steps", type=int, default=10, help="timed steps of ours")
    parser.add_argument("--recipe-steps", type=int, default=3, help="timed steps of the recipe, whose cost is fixed")
    options = parser.parse_args()
    tune_torch()  # for every side
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        facts, bf16 = apart(build, options.corpus, cache, max(options.steps, options.recipe_steps))
        sides = {
            "the paper's recipe, fp32": (recipe, cache, options.recipe_steps),
            "teachercache, fp32, oneDNN off": (ours, cache, options.steps, "fp32", False),
            "teachercache, fp32": (ours, cache, options.steps, "fp32"),
        } | ({"teachercache, bf16": (ours, cache, options.steps, "bf16")} if bf16 else {})
        measured = {}
        for name, call in sides.items():
            say(f"Timing {name}.")
            measured[name] = apart(*call)
    slowest, _ = next(iter(measured.values()))
    print_table(["", ""], facts.items())
    rows = [(name, seconds, slowest / seconds, peak / 1e9) for name, (seconds, peak) in measured.items()]
    print_table(["side", "seconds a step", "times as fast", "peak GB"], rows)


if __name__ == "__main__":
    main()
