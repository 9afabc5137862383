"""A training step of GPT-2 small at batch 32: beside the peers and the hardware's peak, and in each of its modes."""

import time
import timeit
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from inputs import BATCH_SIZE, BATCHES, Inputs
from matplotlib.figure import Figure
from processes import Clock, Timing, apart, ratio, take_turns
from torch.nn import functional as F

from teachercache import TeacherCache
from teachercache.batches.ragged import triangle
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.model.cpu.matmul import linear
from teachercache.runtime.devices import choose_device, has_fast_bf16
from teachercache.runtime.ranks import Ranks
from teachercache.runtime.terminal import print_table, say
from teachercache.train import TrainConfig
from teachercache.train.losses.fused import TokenLoss
from teachercache.train.run.data import Data
from teachercache.train.run.resolving import resolve
from teachercache.train.run.step import Learner
from teachercache.train.students.student import make_student

REPEATS, TURNS = 4, BATCHES - 1
TICKS = 2 * BATCHES if torch.cuda.is_available() else 1  # steps in a turn: a GPU must run ahead of the host
MATMULS = 1 if torch.cuda.is_available() else 5
OURS = "teachercache"


def ours(clock: Clock, dense: bool = False, **options: Any) -> None:
    if dense:
        TokenLoss.fused = lambda loss, hidden, head, _: loss.dense(F.linear(hidden, head.weight))
    keep_large_blocks()
    ranks = Ranks("auto")
    data = Data(TrainConfig(**{"batch_size": BATCH_SIZE, "precision": "fp32", "steps": 1000} | options), ranks)
    config = resolve(data.config, data.train.size, ranks.device)
    learner = Learner(make_student(data)[0], config, data.train, ranks)
    batches, earlier = data.train.from_step(0, config), dict
    for number in range(1, 10**9):
        started = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - started
        metrics = learner.step(number, batch)
        earlier()  # as `tc train` does on a GPU, a step's metrics are read once the next has been launched
        earlier = metrics
        clock.tick(batch[0].labels.numel(), waited)


def matmuls(clock: Clock) -> None:
    """Time large square fp32 matmuls with the fastest library available."""
    device = choose_device("auto")
    size = 8192 if device.type == "cuda" else 2048
    x = torch.randn(size, size, device=device)
    ways = [lambda: (x @ x)[0, 0].item(), lambda: linear(x, x)[0, 0].item()]
    if device.type == "cpu":
        ways.append(lambda: x.numpy() @ x.numpy())
    fastest = min(ways, key=lambda way: min(timeit.repeat(way, number=1, repeat=5)))
    while True:
        for _ in range(MATMULS):
            fastest()
        clock.tick(MATMULS * 2 * size**3)


def flops_a_token(path: Path) -> float:
    """Count the matmul FLOPs that a token needs, forward and backward, without padding or masked attention cells."""
    cache = TeacherCache.open(path)
    config, lengths = cache.teacher_config(), torch.cat([batch.lengths for batch in cache.loader(attention=False)])
    width, layers, cells = config.n_embd, config.n_layer, float(triangle(lengths).sum() / lengths.sum())
    return 6 * width * (12 * width * layers + config.vocab_size + 2 * cells * layers)


def against_peers(inputs: Inputs, plot: Path | None) -> None:
    cache = apart(inputs.cache, "sampled")
    cached = partial(ours, from_cache=cache)
    others = {"The paper's recipe": partial(peers.recipe, inputs, cache)}
    if find_spec("trl"):
        others[f"TRL {version('trl')}, same batches"] = partial(peers.trl, inputs, cache)
        others["TRL at its fastest"] = partial(peers.trl_at_its_fastest, inputs)
    else:
        say("TRL is not installed, so its sides are left out. Install the `bench` extra.")
    others["Packed, live teacher"] = partial(ours, corpus=inputs.corpus, teacher=inputs.teacher, sentences=BATCHES * 32)
    if has_fast_bf16(choose_device("auto")):
        others[f"{OURS} in bf16"] = partial(cached, precision="bf16")
    # One at a time beside ours, since two of them would not fit in memory. The recipe costs the same on any batch.
    pairs = {
        name: take_turns({name: side, OURS: cached}, TURNS, TICKS, {"The paper's recipe": TURNS // REPEATS})
        for name, side in others.items()
    }
    own = Timing(
        [turn for pair in pairs.values() for turn in pair[OURS].turns], max(p[OURS].peak for p in pairs.values())
    )
    rows = [(name, *_metrics(pair[name]), ratio(pair[OURS], pair[name], REPEATS)) for name, pair in pairs.items()]
    header = ["side", "seconds a step", "tokens a second", "peak GB", "ours in fp32 is this many times as fast"]
    print_table(header, [*rows, (OURS, *_metrics(own), "")])
    if plot:
        speeds = {name: pair[name].rate / pair[OURS].rate for name, pair in pairs.items()} | {OURS: 1.0}
        _draw(speeds, {name: pair[name].peak for name, pair in pairs.items()} | {OURS: own.peak}, plot)


def modes(inputs: Inputs) -> None:
    cached = partial(ours, from_cache=apart(inputs.cache, "sampled"))
    exact = apart(partial(inputs.cache, "exact", exact=True, attention=False))
    sides = {f"--kd {kd}": partial(cached, kd=kd) for kd in ("none", "logits", "attention")}
    sides |= {"--kd logits, exact": partial(ours, from_cache=exact), "matmuls": matmuls}
    timed = take_turns(sides, TURNS, TICKS)
    peak = timed.pop("matmuls")
    rows = [
        (name, *_metrics(timing), ratio(timed["--kd none"], timing, REPEATS), f"{timing.waiting:.2%}")
        for name, timing in timed.items()
    ]
    print_table(["mode", "seconds a step", "tokens a second", "peak GB", "times the time", "waits for data"], rows)
    useful, best = timed["--kd logits"].rate * flops_a_token(inputs.cache("sampled")), peak.rates(TURNS).max()
    print(
        f"Useful work with logits: {useful / 1e9:,.0f} GFLOPS. Matmuls reached {peak.rate / 1e9:,.0f} in the "
        f"same minutes, and {best / 1e9:,.0f} at best. So that is {useful / peak.rate:.0%} and {useful / best:.0%}."
    )


def tiny(inputs: Inputs) -> None:
    fused = partial(ours, from_cache=apart(inputs.cache, "sampled"), student="tiny")
    sides = {"tiny": fused, "tiny, dense head and loss": partial(fused, dense=True, graphs=False)}
    timed = take_turns(sides | {"tiny, --kd both": partial(fused, kd="both")}, 4 * TURNS, TICKS)
    rows = [
        (name, *_metrics(timing), ratio(timed["tiny"], timing, REPEATS), f"{timing.waiting:.2%}")
        for name, timing in timed.items()
    ]
    print_table(["student", "seconds a step", "tokens a second", "peak GB", "times the time", "waits for data"], rows)


def _metrics(timing: Timing) -> tuple[float, float, float]:
    return timing.seconds / TICKS, timing.rate, timing.peak / 1e9


def _draw(speeds: dict[str, float], peaks: dict[str, int], path: Path) -> None:
    figure = Figure((9, 0.9 + 0.4 * len(speeds)), dpi=120, layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    names, slowest = list(speeds), min(speeds.values())
    colours = ["#1f6fb2" if name.startswith(OURS) else "#a9b1ba" for name in names]
    speed.bar_label(speed.barh(names, np.array(list(speeds.values())) / slowest, color=colours), fmt="%.1f×", padding=3)
    memory.bar_label(memory.barh(names, np.array(list(peaks.values())) / 1e9, color=colours), fmt="%.1f", padding=3)
    speed.invert_yaxis()
    for axes, title in [(speed, "Speed, against the slowest"), (memory, "Peak memory in GB")]:
        axes.set_title(title, loc="left", fontsize=11)
        axes.margins(x=0.12)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)
