"""How faithful each kind of cache stays over many epochs: a student's true KL on held-out rows, as training goes on.

The students share their start, their batches and their dropout. Two ideas that are not in the product are measured too:
a hidden state of low rank, and a sample that is blended toward the bucket as the epochs pass.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from processes import apart
from transformers import GPT2Config

from teachercache import Batch, CacheConfig, PackedModel, TeacherCache, build_cache
from teachercache.batches.hidden_codes import pack, unpack
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.model.loading import fresh_model, load_model
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.runtime.devices import autocast, choose_device, has_fast_bf16
from teachercache.runtime.terminal import print_table, say
from teachercache.train import LossConfig, distillation_loss

ARMS = {
    "exact": {"exact": True, "samples": 0},
    "sampled": {},
    "blended": {},
    "8-bit": {"hidden_bits": 8, "samples": 0},
    "4-bit": {"hidden_bits": 4, "samples": 0},
    "2-bit": {"hidden_bits": 2, "samples": 0},
    "low-rank": {"hidden_bits": 8, "samples": 0},
}
RANK = 192  # in 8 bits, as many bytes as all of GPT-2's dimensions in 2
HALF_LIFE = 10  # epochs after which the sample has half of the tail's weight


def low_rank(cache: TeacherCache) -> Callable[[Batch], Batch]:
    """Project the states on their RANK principal components."""
    states = torch.cat([unpack(batch.hidden_codes[0], 8) for batch in cache.loader()]).float()
    mean = states.mean(0)
    basis = torch.linalg.svd(states - mean, full_matrices=False).Vh[:RANK]

    def project(batch: Batch) -> Batch:
        reduced = (unpack(batch.hidden_codes[0], 8) - mean) @ basis.T @ basis + mean
        return replace(batch, hidden_codes=pack(reduced, 8)[None])

    return project


def run(options: argparse.Namespace, work: Path, arm: str) -> tuple[float, ...]:
    keep_large_blocks()
    common = {"teacher": options.teacher, "attention": False, "device": "cpu", "precision": "fp32"}
    held_out = build_cache(options.corpus, work / "held-out", CacheConfig(exact=True, limit=options.held_out, **common))
    config = CacheConfig(skip=options.held_out, limit=options.rows, **common, **ARMS[arm])
    cache = build_cache(options.corpus, work / "-".join(map(str, ["cache", *ARMS[arm].values()])), config)
    torch.manual_seed(0)
    tiny = GPT2Config(vocab_size=cache.teacher.vocab_size, n_embd=128, n_layer=2, n_head=4)
    student = PackedModel(load_model(options.student, dtype=torch.float32) if options.student else fresh_model(tiny))
    optimizer, cpu = torch.optim.AdamW(student.parameters(), options.lr, fused=True), choose_device("cpu")
    loss = LossConfig(sampled_softmax=options.sampled_softmax or None)
    prepare, kls, seconds, steps = low_rank(cache) if arm == "low-rank" else lambda batch: batch, [], 0.0, 0
    for epoch in range(max(options.epochs)):
        for batch in map(prepare, cache.loader(epoch=epoch)):
            started, steps = time.perf_counter(), steps + 1
            torch.manual_seed(steps)
            with autocast(cpu, "bf16" if options.student and has_fast_bf16(cpu) else "fp32"):
                output = student.train()(batch)
            total = distillation_loss(output, batch, loss).loss
            if arm == "blended":
                bucket = distillation_loss(output, batch, loss.model_copy(update={"tail": "bucket"})).loss
                total = torch.lerp(total, bucket, epoch / (epoch + HALF_LIFE))
            total.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds += time.perf_counter() - started
        if epoch + 1 in options.epochs:
            with torch.no_grad():
                [whole] = held_out.loader(len(held_out))
                kls.append(float(distillation_loss(student.eval()(whole), whole).logit_kl))
            say(f"{arm}, epoch {epoch + 1}: {kls[-1]:.3f}")
    size = (info := cache.info())["bytes_per_token"]
    if arm == "low-rank":  # its cache holds every dimension
        size -= info["arrays"]["hidden_codes"]["bytes_per_token"] * (1 - RANK / cache.head.weight.shape[1])
    return size, seconds / steps, *kls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+", help="such as BabyLM's *.train")
    parser.add_argument("--teacher", default=DEFAULT_TEACHER)
    parser.add_argument("--student", help="a trained model to start from. Default: tiny, with fresh weights")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--epochs", nargs="+", type=int, default=[1, 10, 80, 500])
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--held-out", type=int, default=200)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--sampled-softmax", type=int, default=2048, help="0 for the whole softmax")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the caches")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [(arm, *apart(run, options, options.keep or Path(scratch), arm)) for arm in options.arms]
    print_table(["cache", "bytes a token", "seconds a step", *(f"KL after {n}" for n in sorted(options.epochs))], rows)


if __name__ == "__main__":
    main()
