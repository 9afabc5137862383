"""How faithful each kind of cache stays over many epochs: a student's true KL on held-out rows, as training goes on.

The students share their start, their batches and their dropout.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from inputs import PAPER_CUT
from processes import apart
from transformers import GPT2Config

from teachercache import CacheConfig, PackedModel, build_cache
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.model.loading import fresh_model, load_model
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.runtime.devices import autocast, choose_device, has_fast_bf16
from teachercache.runtime.terminal import print_table, say
from teachercache.train import LossConfig, distillation_loss

ARMS = {
    "exact": {"exact": True, "samples": 0},
    "sampled": {"hidden_bits": 0},
    "8-bit": {"hidden_bits": 8, "samples": 0},
    "4-bit": {"hidden_bits": 4, "samples": 0},
    "2-bit": {"hidden_bits": 2, "samples": 0},
}


def run(options: argparse.Namespace, work: Path, arm: str) -> tuple[float, ...]:
    keep_large_blocks()
    common = {"teacher": options.teacher, "attention": False, "device": "cpu", "precision": "fp32", **PAPER_CUT}
    held_out = build_cache(options.corpus, work / "held-out", CacheConfig(exact=True, limit=options.held_out, **common))
    config = CacheConfig(skip=options.held_out, limit=options.rows, **common, **ARMS[arm])
    cache = build_cache(options.corpus, work / "-".join(map(str, ["cache", *ARMS[arm].values()])), config)
    torch.manual_seed(0)
    tiny = GPT2Config(vocab_size=cache.teacher.vocab_size, n_embd=128, n_layer=2, n_head=4)
    student = PackedModel(load_model(options.student, dtype=torch.float32) if options.student else fresh_model(tiny))
    optimizer = torch.optim.AdamW(student.parameters(), options.lr, fused=True)
    cpu = choose_device("cpu")
    loss = LossConfig(sampled_softmax=options.sampled_softmax or None)
    kls = []
    seconds = 0.0
    steps = 0
    for epoch in range(max(options.epochs)):
        for batch in cache.loader(epoch=epoch):
            started = time.perf_counter()
            steps = steps + 1
            torch.manual_seed(steps)
            with autocast(cpu, "bf16" if options.student and has_fast_bf16(cpu) else "fp32"):
                output = student.train()(batch)
            distillation_loss(output, batch, loss).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds += time.perf_counter() - started
        if epoch + 1 in options.epochs:
            with torch.no_grad():
                [whole] = held_out.loader(len(held_out))
                kls.append(float(distillation_loss(student.eval()(whole), whole).logit_kl))
            say(f"{arm}, epoch {epoch + 1}: {kls[-1]:.3f}")
    return cache.info()["bytes_per_token"], seconds / steps, *kls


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
