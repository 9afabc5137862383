"""What each setting of --top-k and --samples costs on disk, and how close it comes to GPT-2's whole distribution.

The angle is between two gradients of the KL by distilgpt2's head: from a cache, and from the exact target. The
students are tiny, share their start and their batches, and are compared with the teacher on held-out sentences.
"""

import argparse
import copy
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from inputs import PAPER_CUT
from processes import apart
from transformers import GPT2Config

from teachercache import Batch, CacheConfig, PackedModel, TeacherCache, build_cache
from teachercache.batches.batch import collate
from teachercache.cache.sampling import Sampler
from teachercache.model.loading import fresh_model, load_model
from teachercache.runtime.terminal import print_table, progress
from teachercache.train import LossConfig, distillation_loss

Setting = tuple[int, int] | None  # the top k and the samples, or None for the exact target
SETTINGS: list[Setting] = [None, (32, 32), (8, 56), (8, 26), (8, 8), (32, 0)]
TRAIN = 6000
HELD_OUT = 600
ANGLE_SENTENCES = 368


def config_of(setting: Setting, limit: int) -> CacheConfig:
    top_k, samples = setting or (1, 0)
    kept = {"top_k": top_k, "samples": samples, "exact": setting is None, "hidden_bits": 0, "attention": False}
    return CacheConfig(limit=limit, device="cpu", **kept, **PAPER_CUT)


def head_gradient(student: PackedModel, cache: TeacherCache) -> torch.Tensor:
    total = torch.zeros_like(student.head.weight)
    for batch in cache.loader():
        with torch.no_grad():
            output = student(batch)
        # The KL alone: beside it at this weight, the cross-entropy is a millionth.
        loss = distillation_loss(output, batch, LossConfig(alpha_logits=1e6)).loss * batch.labels.numel()
        total += torch.autograd.grad(loss, student.head.weight)[0]
    return total.flatten().double()


def sizes_and_angles(corpus: list[str], work: Path) -> list[tuple[float, float]]:
    student = PackedModel(load_model("distilbert/distilgpt2").eval())
    caches = [build_cache(corpus, work / f"{each}", config_of(each, ANGLE_SENTENCES)) for each in SETTINGS]
    gradients = [head_gradient(student, cache) for cache in caches]
    cosines = [float(torch.cosine_similarity(gradient, gradients[0], 0).clamp_max(1)) for gradient in gradients]
    return [(c.info()["bytes_per_token"], math.degrees(math.acos(x))) for c, x in zip(caches, cosines, strict=True)]


def as_stored(batch: Batch, sampler: Sampler, logits: torch.Tensor) -> Batch:
    """Return the batch as a cache with this sampler would store it, without a teacher pass for each setting."""
    kept = {name: x[None] for name, x in sampler.choose(logits.clone(), sampler.windows(batch)).items()}
    rounded = {name: kept[name].half().float() for name in ("top_logprobs", "tail_logprobs")}
    return replace(batch, hidden=None, **kept | rounded)


def students_kl(corpus: list[str], work: Path, steps: int) -> list[float]:
    cache = build_cache(corpus, work / "exact", config_of(None, TRAIN + HELD_OUT))
    head = cache.head
    assert head is not None
    torch.manual_seed(0)
    start = fresh_model(GPT2Config(n_embd=128, n_layer=2, n_head=4))
    students = [PackedModel(copy.deepcopy(start)).train() for _ in SETTINGS]
    optimizers = [torch.optim.AdamW(student.parameters(), 2e-3, fused=True) for student in students]
    samplers = {setting: Sampler(head, *setting, seed=0) for setting in SETTINGS if setting}
    batches = (batch for epoch in range(steps) for batch in cache.loader(epoch=epoch, sentences=TRAIN))
    with progress("Training", steps, "steps") as advance:
        for step, batch in zip(range(steps), batches, strict=False):
            logits = head.aligned_logits(batch.hidden[0])
            for setting, student, optimizer in zip(SETTINGS, students, optimizers, strict=True):
                given = as_stored(batch, samplers[setting], logits) if setting else batch
                torch.manual_seed(step)
                distillation_loss(student(given), given).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            advance(1)
    arrays = ("slot_ids", "slot_logprobs", "tail", "hidden")
    held_out = collate([cache.read(i, i + 1, arrays)[0] for i in range(TRAIN, len(cache))], cache.teacher, head)
    with torch.no_grad():
        return [float(distillation_loss(student.eval()(held_out), held_out).logit_kl) for student in students]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+", help="such as BabyLM's *.train")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the caches")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = options.keep or Path(scratch)
        measured = apart(sizes_and_angles, options.corpus, work)
        divergences = apart(students_kl, options.corpus, work, options.steps)
    rows = [
        ("{} + {}".format(*setting) if setting else "exact", *values, kl)
        for setting, values, kl in zip(SETTINGS, measured, divergences, strict=True)
    ]
    print_table(["top k + samples", "bytes a token", "degrees from the exact gradient", "a student's KL"], rows)


if __name__ == "__main__":
    main()
