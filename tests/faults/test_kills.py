"""A command that is killed, stopped or out of disk, and then run again, ends as if nothing had happened."""

import os
import random
import resource
import signal
import time
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import pytest
import safetensors.torch

import children
import tiny
from teachercache import sql
from teachercache.runtime.files import staged

COMMANDS = ["build", "train", "eval", "generate"]
VIEWS = [
    "metrics",
    "pair_scores",
    "perplexities",
    "generations",
    "(SELECT run, status, step, best_step, tokens FROM runs)",
]


def pytest_generate_tests(metafunc):
    if "kill" in metafunc.fixturenames:
        kills = enumerate(islice(cycle(COMMANDS), metafunc.config.getoption("kills")))
        metafunc.parametrize(("kill", "name"), list(kills))


@pytest.fixture(scope="module")
def commands(tmp_path_factory, teacher, caches, held_out):
    root = tmp_path_factory.mktemp("inputs")
    text, prompts = (
        tiny.write_lines(root / "a.txt", tiny.LINES[:160]),
        tiny.write_lines(root / "b.txt", tiny.LINES[:40]),
    )
    rows = [(line, line[::-1], f"task {i % 3}") for i, line in enumerate(tiny.LINES[:400])]
    pairs = tiny.write_pairs(root / "pairs.tsv", rows)
    schedule = "--steps 24 --batch-size 8 --seed 1 "
    schedule += "--checkpoint-every 3 --validate-every 4 --eval-every 8 --eval-limit 2"
    commands = {
        "build": f"cache build {text} --out cache --teacher {teacher} --exact",
        "train": f"train --from-cache {caches['sampled']} --kd both --validation {held_out} --pairs {pairs} {schedule}",
        "eval": f"eval {teacher} --pairs {pairs} --perplexity {held_out}",
        "generate": f"generate {prompts} --model {teacher} --out out.jsonl --max-new-tokens 12 --batch-size 3",
    }
    return {name: [*command.split(), "--device", "cpu"] for name, command in commands.items()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, commands):
    @cache
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        with children.running(*commands[name], cwd=folder) as process:
            started = first_write(folder, process)
        assert process.exitcode == 0, Path("log").read_text()
        return outcome(folder), time.monotonic() - started

    return run


def first_write(folder, process):
    """Moments are counted from here, since a kill before it tests nothing."""
    while process.is_alive() and not any(folder.iterdir()):
        time.sleep(0.002)
    return time.monotonic()


def outcome(folder):
    """Every row of the results, every other file's bytes, and the names of any drafts that were left."""
    rows = {view: sql(f"FROM {view} ORDER BY ALL", folder / "results").to_pydict() for view in VIEWS}
    files = tiny.contents(folder)
    return rows, {name: data for name, data in files.items() if ".lock" not in name and not name.endswith(".parquet")}


@pytest.fixture
def work():
    Path("work").mkdir()
    return Path("work").absolute()


def finish_and_compare(command, folder, expected):
    code, log = children.run(*command, cwd=folder)
    assert code == 0, log
    assert outcome(folder) == expected


def test_sigkill_at_a_random_moment(commands, unbroken, tmp_path, kill, name):
    expected, seconds = unbroken(name)
    delay = random.Random(kill).uniform(0, seconds)
    for attempt in range(20):  # a run that is quicker than the first may end before its moment
        (folder := tmp_path / str(attempt)).mkdir()
        with children.running(*commands[name], cwd=folder) as process:
            first_write(folder, process)
            time.sleep(delay * 0.8**attempt)
            process.kill()
        if process.exitcode == -signal.SIGKILL:
            break
    assert process.exitcode == -signal.SIGKILL
    left = tiny.contents(folder)
    finish_and_compare(commands[name], folder, expected)
    print(
        f"{name} killed at {delay * 0.8**attempt / seconds:.0%}, with {sum('.partial' in x for x in left)} half written"
    )


@pytest.mark.parametrize(("name", "number"), [*zip(COMMANDS, cycle([signal.SIGTERM, signal.SIGINT]), strict=False)])
def test_ctrl_c_and_sigterm_say_how_to_go_on(commands, unbroken, work, name, number):
    sign = {"build": "parts/00001", "train": "step-*"}.get(name, "*1.parquet")
    with children.running(*commands[name], cwd=work) as process:
        while process.is_alive() and not list(work.glob(f"*/{sign}" if name == "build" else f"*/runs/*/*/{sign}")):
            time.sleep(0.002)
        os.kill(process.pid, number)
    log = Path("log").read_text()
    assert process.exitcode == 130 and "the same command again to go on" in log and "Traceback" not in log
    assert ("Saved a checkpoint" in log) == (name == "train")
    finish_and_compare(commands[name], work, unbroken(name)[0])


# A limit on the size of a file fails a write as a full disk does, in Python, Rust and C++ alike.
@pytest.mark.parametrize(("name", "size"), [("build", 30_000), ("train", 100_000), ("train", 400_000), ("eval", 2500)])
def test_a_full_disk_gives_a_clear_error_and_resumes(commands, unbroken, work, name, size):
    code, log = children.run(*commands[name], cwd=work, limits={resource.RLIMIT_FSIZE: size})
    assert code == 1 and "the disk is full" in log and "Free some space" in log and "Traceback" not in log
    assert not list(work.rglob("*.partial"))
    finish_and_compare(commands[name], work, unbroken(name)[0])


def test_a_checkpoint_outlives_the_failure_of_the_next(tc, commands, monkeypatch):
    def save(tensors, path, save_file=safetensors.torch.save_file, **options):
        if "step-000000006" in str(path) and path.name == "optimizer.safetensors":
            raise OSError(28, "No space left on device")
        save_file(tensors, path, **options)

    monkeypatch.setattr(safetensors.torch, "save_file", save)
    assert "the disk is full" in tc(*commands["train"]).err
    monkeypatch.setattr(safetensors.torch, "save_file", save.__defaults__[0])
    assert "after step 3" in tc(*commands["train"]).err


@pytest.mark.parametrize("name", COMMANDS)
def test_two_commands_at_once_do_no_damage(commands, unbroken, work, name):
    command = commands[name]
    with children.running(*command, cwd=work, log="a") as a, children.running(*command, cwd=work, log="b") as b:
        pass
    for process, log in [(a, "a"), (b, "b")]:
        assert process.exitcode == 0 or (name != "build" and "Another process" in Path(log).read_text())
    assert outcome(work) == unbroken(name)[0]


def test_an_interrupt_while_a_folder_is_replaced_keeps_the_old_one(monkeypatch):
    Path("model").mkdir()
    Path("model/weights").write_text("old")

    def replace(self, target, original=Path.replace):
        if self.name == ".model.partial":
            raise KeyboardInterrupt
        return original(self, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt), staged(Path("model")) as draft:
        draft.mkdir()
    assert [path.name for path in Path().iterdir()] == ["model"] and Path("model/weights").read_text() == "old"
