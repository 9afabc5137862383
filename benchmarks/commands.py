"""Whole commands: how soon they answer when there is nothing to do, and against the first release."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from inputs import Inputs, enlarge
from processes import apart, ratio, take_turns

from teachercache import sql
from teachercache.runtime.terminal import print_table

FIRST_RELEASE = "828717a"
TC = [sys.executable, "-P", "-m", "teachercache"]
STEPS, SENTENCES, HELD_OUT = 150, 1600, 320


def startup(inputs: Inputs) -> None:
    teacher, work = apart(inputs.small_teacher), Path(tempfile.mkdtemp(dir=inputs.work))
    (sweep := work / "sweep.toml").write_text(
        f"corpus = {json.dumps([str(Path(x).absolute()) for x in inputs.corpus])}\nteacher = {json.dumps(teacher)}\n"
        "cache.limit = 64\ntrain.steps = 1\n"
    )
    cache, results = str(work / "cache"), ["--results", str(work / "results")]
    finished = {
        "a finished build": ["cache", "build", *inputs.corpus, "--out", cache, "--teacher", teacher, "--limit", "64"],
        "a finished run": ["train", "--from-cache", cache, "--steps", "1", *results],
        "a finished sweep": ["sweep", str(sweep), *results],
    }
    for words in finished.values():
        subprocess.run([*TC, *words], check=True, capture_output=True)
    quick = {"cache info": ["cache", "info", cache], "a misspelt cache": ["train", "--from-cache", f"{cache}s"]}
    quick["a misspelt corpus"] = ["cache", "build", f"{cache}.txt", "--out", cache]
    commands = {"importing GPT-2's class": [sys.executable, "-c", "from transformers import GPT2LMHeadModel"]}
    commands |= {name: [*TC, *words] for name, words in (quick | finished).items()}
    seconds = {name: min(_seconds(command) for _ in range(2)) for name, command in commands.items()}
    base = next(iter(seconds.values()))
    print_table(["", "seconds", "of the import"], [(name, x, f"{x / base:.0%}") for name, x in seconds.items()])


def released(inputs: Inputs) -> None:
    """The loader on short rows without attention, and the tiny student's step and its held-out KL."""
    then, plain = _first_release(inputs.work), {"attention": False, "layout_version": 1}
    cache = apart(partial(inputs.cache, "plain", limit=SENTENCES, **plain))
    held_out = apart(partial(inputs.cache, "held-out", skip=SENTENCES, limit=HELD_OUT, exact=True, attention=False))
    side = [sys.executable, str(Path(__file__).with_name("loader_side.py"))]
    side.append(str(apart(enlarge, cache, inputs.work / "plain-50k", 50_000)))
    timed = take_turns({FIRST_RELEASE: [*then, *side], "now": side}, 4)
    print(f"The loader gives {timed['now'].rate:,.0f} tokens a second: {ratio(timed['now'], timed[FIRST_RELEASE], 4)}.")

    results, rows = tempfile.mkdtemp(dir=inputs.work), []
    train = [*TC, "train", "--from-cache", str(cache), "--student", "tiny", "--lr", "2e-3", "--steps", str(STEPS)]
    runs = {FIRST_RELEASE: [*then, *train], "now": train, "sampled-softmax": [*train, "--sampled-softmax", "2048"]}
    for name, command in runs.items():
        for words in ([*command, "--name", name], [*TC, "eval", name, "--from-cache", str(held_out)]):
            subprocess.run([*words, "--results", results], check=True, capture_output=True)
    query = "SELECT run, seconds / steps, kl FROM runs JOIN agreements USING (run) ORDER BY started"
    rows = [tuple(row.values()) for row in sql(query, results).to_pylist()]
    print_table(["tiny", "seconds a step", "held-out KL", "times as fast"], [(*x, rows[0][1] / x[1]) for x in rows])


def _first_release(work: Path) -> list[str]:
    """Install it from this clone's history. Gives the words that put it on a command's path."""
    if not (target := work / FIRST_RELEASE).exists():
        source = f"git+{Path(__file__).parents[1].absolute().as_uri()}@{FIRST_RELEASE}"
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", target, source], check=True)
    return ["env", f"PYTHONPATH={target}"]


def _seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, capture_output=True)
    return time.perf_counter() - started
