"""A training step of GPT-2 small at batch 32: beside the paper's recipe and the hardware's peak, and in each mode."""

import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from clock import Clock
from inputs import BATCH_SIZE, BATCHES, PAPER_CUT, Inputs
from processes import Timing, apart, ratio, take_turns

from teachercache import TeacherCache
from teachercache.batches.ragged import triangle
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.model.cpu.matmul import linear
from teachercache.runtime.devices import choose_device
from teachercache.runtime.terminal import print_table
from teachercache.train import TrainConfig
from teachercache.train.run.resolving import resolve
from teachercache.train.run.training import make_trainer, open_data
from teachercache.train.students.student import make_student

REPEATS = 4
TURNS = BATCHES - 1
TICKS = 2 * BATCHES if torch.cuda.is_available() else 1  # steps in a turn: a GPU must run ahead of the host
MATMULS = 1 if torch.cuda.is_available() else 5
OURS = "teachercache"


def ours(clock: Clock, **options: Any) -> None:
    keep_large_blocks()
    data = open_data(TrainConfig(**{"batch_size": BATCH_SIZE, "precision": "fp32", "steps": 1000} | options), "results")
    student = make_student(data)
    config = resolve(data, student.model)
    trainer = make_trainer(student, data, config)
    batches = data.train.from_step(0, config)
    earlier = dict
    for number in range(1, 10**9):
        started = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - started
        metrics = trainer.step(number, batch, config.lr)
        earlier()  # as `tc train` does on a GPU, a step's metrics are read once the next has been launched
        earlier = metrics
        clock.tick(batch[0].labels.numel(), waited)


def matmuls(clock: Clock, dtype: torch.dtype = torch.float32) -> None:
    """Time large square matmuls with the fastest library available."""
    device = choose_device("auto")
    size = 8192 if device.type == "cuda" else 2048
    x = torch.randn(size, size, device=device).to(dtype)
    ways = [lambda: (x @ x)[0, 0].item(), lambda: linear(x, x)[0, 0].item()]
    if device.type == "cpu" and dtype == torch.float32:
        ways.append(lambda: x.numpy() @ x.numpy())
    fastest = min(ways, key=lambda way: min(timeit.repeat(way, number=1, repeat=5)))
    while True:
        for _ in range(MATMULS):
            fastest()
        clock.tick(MATMULS * 2 * size**3)


def flops_a_token(path: Path) -> float:
    """Count the matmul FLOPs that a token needs, forward and backward, without padding or masked attention cells."""
    cache = TeacherCache.open(path)
    config = cache.teacher_config()
    lengths = torch.cat([batch.lengths for batch in cache.loader(attention=False)])
    width = config.n_embd
    layers = config.n_layer
    cells = float(triangle(lengths).sum() / lengths.sum())
    return 6 * width * (12 * width * layers + config.vocab_size + 2 * cells * layers)


def sentences(inputs: Inputs) -> None:
    """Against the paper's recipe, which costs the same on any batch, and against our own loop with a live teacher."""
    cache = apart(inputs.cache, "sampled")
    recipe = "The paper's recipe"
    sides = {recipe: partial(peers.recipe, inputs, cache)}
    sides["Packed, live teacher"] = partial(
        ours, corpus=inputs.corpus, teacher=inputs.teacher, sentences=BATCHES * 32, **PAPER_CUT
    )
    sides[OURS] = partial(ours, from_cache=cache, tail="sampled")
    timed = take_turns(sides, TURNS, TICKS, {recipe: TURNS // REPEATS})
    rows = [(name, *_metrics(timing), ratio(timed[OURS], timing, REPEATS)) for name, timing in timed.items()]
    print_table(["side", "seconds a step", "tokens a second", "peak GB", "ours is this many times as fast"], rows)


def modes(inputs: Inputs) -> None:
    cached = partial(ours, from_cache=apart(inputs.cache, "sampled"), tail="sampled")
    exact = apart(partial(inputs.cache, "exact", exact=True, attention=False))
    sides = {f"--kd {kd}": partial(cached, kd=kd) for kd in ("none", "logits", "attention")}
    sides["--kd logits, smooth"] = partial(cached, tail="smooth")
    sides |= {"--kd logits, exact": partial(ours, from_cache=exact), "matmuls": matmuls}
    timed = take_turns(sides, TURNS, TICKS)
    peak = timed.pop("matmuls")
    rows = [
        (name, *_metrics(timing), ratio(timed["--kd none"], timing, REPEATS), f"{timing.waiting:.2%}")
        for name, timing in timed.items()
    ]
    print_table(["mode", "seconds a step", "tokens a second", "peak GB", "times the time", "waits for data"], rows)
    useful = timed["--kd logits"].rate * flops_a_token(inputs.cache("sampled"))
    best = peak.rates(TURNS).max()
    print(
        f"Useful work with logits: {useful / 1e9:,.0f} GFLOPS. Matmuls reached {peak.rate / 1e9:,.0f} in the "
        f"same minutes, and {best / 1e9:,.0f} at best. So that is {useful / peak.rate:.0%} and {useful / best:.0%}."
    )


def _metrics(timing: Timing) -> tuple[float, float, float]:
    return timing.seconds / TICKS, timing.rate, timing.peak / 1e9
