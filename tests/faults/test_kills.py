"""A command that is killed, stopped or out of disk, and then run again, ends as if nothing had happened.

One whose files were damaged in between does so too, or names the damage and gives advice that works.
"""

import os
import random
import re
import resource
import shlex
import shutil
import signal
import sys
import threading
from functools import cache, partial
from itertools import count, cycle, islice
from pathlib import Path

import pytest
import safetensors.torch

import children
import tiny
from teachercache import sql
from teachercache.results.schemas import SCHEMAS
from teachercache.runtime.files import remove, staged
from teachercache.train.distilling import planning, showcase, stages

BASIC = ["build", "train", "eval", "generate"]
EVERY = [*BASIC, "distil", "shrink", "extend", "sweep", "attribute"]
WITH_RESULTS = [name for name in EVERY if name not in ("build", "shrink")]
# Columns that differ from run to run.
TIMED = {"runs": "seconds, tokens_per_second, started, updated", "generations": "seconds"}
SWEEP = """corpus = "{}"
teacher = "{}"
train = {{steps = 6, batch_size = 8, checkpoint_every = 2, device = "cpu"}}
eval = {{pairs = "package:demo-pairs.tsv", limit = 3}}
grid = [{{kd = ["none", "logits"]}}]
"""


def pytest_generate_tests(metafunc):
    """Without --kills, a few trials. With it, a third of the kills are followed by damage."""
    kills = metafunc.config.getoption("kills")
    if kills:  # too slow to import for the other tests' sake
        children.PRELOADED[:-1] = ["writers", "teachercache.attribution.tracing"]
    names, trials = {
        "test_sigkill": (EVERY, kills - kills // 3 or 6),
        "test_sigkill_and_then_damage": (WITH_RESULTS, kills // 3 or 1),
        "test_damage_to_finished_work": (WITH_RESULTS, kills // 3 or 4),
        "test_ctrl_c_and_sigterm_say_how_to_go_on": (EVERY, kills // 6 or 4),
        "test_two_commands_at_once_do_no_damage": (EVERY, len(EVERY if kills else BASIC)),
    }.get(metafunc.function.__name__, ([], 0))
    if trials:
        metafunc.parametrize(("name", "trial"), list(zip(islice(cycle(names), trials), count())))


@pytest.fixture
def draw(request, name, trial):
    return random.Random(request.node.name)


@pytest.fixture(scope="module")
def commands(tmp_path_factory, teacher, caches, held_out, tagger, candidates):
    root = tmp_path_factory.mktemp("inputs")
    text, prompts = (tiny.write_lines(root / f"{rows}.txt", tiny.LINES[:rows]) for rows in (160, 24))
    rows = [(line, line[::-1], f"task {i % 3}") for i, line in enumerate(tiny.LINES[:100])]
    pairs = tiny.write_pairs(root / "pairs.tsv", rows)
    deep = tiny.save(root / "deep", n_layer=3)
    (root / "s.toml").write_text(SWEEP.format(prompts, teacher))
    train = f"train --from-cache {caches['sampled']} --kd both --validation {held_out} --pairs {pairs} --batch-size 8 "
    train += "--seed 1 --checkpoint-every 3 --validate-every 4 --eval-every 8 --eval-limit 2"
    named = " ".join(f"{name}={candidates[name]}" for name in "bcd")
    commands = {
        "build": f"cache build {text} --out cache --teacher {teacher} --exact",
        "train": f"{train} --steps 16",
        "eval": f"eval {teacher} --pairs {pairs} --perplexity {held_out}",
        "generate": f"generate {prompts} --model {teacher} --out out.jsonl --max-new-tokens 6 --batch-size 3",
        "distil": f"distil {deep} {text} --out student --size 0.8",
        "shrink": f"shrink {deep} {text} --out student --size 0.7 --calibration-tokens 512",
        "extend": f"{train} --steps 24 --extend",
        "sweep": f"sweep {root / 's.toml'}",
        "attribute": f"attribute --student {candidates['a']} --tagger {tagger} --teacher {named}",
    }
    device = {"sweep": ["--devices", "cpu"], "attribute": []}
    return {name: [*command.split(), *device.get(name, ["--device", "cpu"])] for name, command in commands.items()}


def prepare(name, moment=0, number=signal.SIGKILL, delay=0):
    """In the child: count the calls that change files, and send a signal before one of them, or a little later."""
    if name == "attribute":
        import writers  # noqa: F401 (it defines the tagger)
    planning.STEP_TOKENS = 128
    planning.FEWEST_STEPS = 1
    showcase.NEW_TOKENS = showcase.TIMED_TOKENS = 1
    # So that the plan of `tc distil` is the same each time.
    divide = planning.divide
    planning.divide = lambda _, __, tokens, ___, cuts: divide(12, planning.Speeds(0.002, 0.006, 0), tokens, 0, cuts)
    stages.fit_schedule = lambda *_: None
    moments = count(1)
    tally = os.open("../moments", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    send = partial(os.kill, os.getpid(), number)

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            os.write(tally, b".")
            if next(moments) == moment:
                threading.Timer(delay, send).start() if delay else send()

    sys.addaudithook(audit)


class Bench:
    """Runs every trial in one folder, since results hold its path."""

    def __init__(self, root, commands):
        self.root = root
        self.work = root / "work"
        self.commands = commands
        self.unbroken = cache(self._unbroken)

    def reset(self, name, finished=False):
        remove(self.work)
        start = name if finished else "train" if name == "extend" else None
        shutil.copytree(self.root / start, self.work) if start else self.work.mkdir()

    def run(self, name, *signal, **options):
        return children.run(*self.commands[name], cwd=self.work, prepare=partial(prepare, name, *signal), **options)

    def kill(self, name, draw):
        """Half of the kills come a little after a call, to fall inside the writes of libraries too."""
        moment = draw.randint(1, self.unbroken(name)[1])
        self.reset(name)
        code, log = self.run(name, moment, signal.SIGKILL, draw.choice([0, draw.uniform(0, 0.005)]))
        assert code == -signal.SIGKILL, log

    def finish(self, name):
        code, log = self.run(name)
        assert code == 0, log
        assert list(self.differences(name)) == []

    def differences(self, name):
        """Of each view and file that is not as an unbroken run leaves it, what it holds and what it should."""
        found = self.ending()
        expected = self.unbroken(name)[0]
        pairs = {key: (found.get(key), expected.get(key)) for key in sorted(found | expected)}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    def ending(self):
        results = self.work / "results"
        rows = {}
        for view in SCHEMAS.keys() & {folder.name for folder in results.glob("runs/*/*")}:
            columns = f"* EXCLUDE ({TIMED[view]})" if view in TIMED else "*"
            config = " REPLACE (json_merge_patch(config, '{\"plan\": null}') AS config)" if view == "jobs" else ""
            rows[view] = sql(f"SELECT {columns}{config} FROM {view} ORDER BY ALL", results).to_pylist()
        files = {name: data for name, data in tiny.contents(self.work).items() if ".lock" not in name}
        if card := files.get("student/README.md"):
            files["student/README.md"] = re.sub(b"tokens a second.*", b"", card)
        return rows | {name: data for name, data in files.items() if not re.search(UNEVEN, name)}

    def _unbroken(self, name):
        """How the command ends, and how many moments it has."""
        if name == "extend":
            self.unbroken("train")
        self.reset(name)
        code, log = self.run(name)
        assert code == 0, log
        shutil.copytree(self.work, self.root / name)
        return self.ending(), (self.root / "moments").stat().st_size


# Tables are compared by their rows, and an ended run's state holds its seconds.
UNEVEN = r"\.parquet$|earlier/step-\d+/state\.json$"


@pytest.fixture(scope="module")
def bench(tmp_path_factory, commands):
    return Bench(tmp_path_factory.mktemp("bench"), commands)


def test_sigkill(bench, name, draw, record_property):
    bench.kill(name, draw)
    record_property("outcome", "left a draft" if any(bench.work.rglob("*.partial")) else "left none")
    bench.finish(name)


def test_sigkill_and_then_damage(bench, name, draw, record_property):
    bench.kill(name, draw)
    while not stored_files(bench.work):
        bench.kill(name, draw)
    record_property("outcome", damage_and_recover(bench, name, draw))


def test_damage_to_finished_work(bench, name, draw, record_property):
    bench.unbroken(name)
    bench.reset(name, finished=True)
    record_property("outcome", damage_and_recover(bench, name, draw))


def stored_files(work):
    files = sorted(file for file in (work / "results").rglob("*") if file.is_file() and file.stat().st_size)
    return [file for file in files if not any(step.startswith(".") for step in file.relative_to(work).parts)]


def damage_and_recover(bench, name, draw):
    """Flip a bit of a file in the results or cut it, run the command, and do as it says."""
    files = stored_files(bench.work)
    kinds = {file: re.sub(r"\d+|parts/.*/c/.*", "", str(file.relative_to(bench.work))) for file in files}
    kind = draw.choice(sorted(set(kinds.values())))  # or most trials would hit a cache's many chunks
    file = draw.choice([file for file in files if kinds[file] == kind])
    data = bytearray(file.read_bytes())
    key = str(file.relative_to(bench.work))
    place = draw.randrange(len(data))
    data[place:] = draw.choice([b"", bytes([data[place] ^ 1 << draw.randrange(8)]) + data[place + 1 :]])
    file.write_bytes(data)
    print(f"{key}: {'cut' if len(data) == place else 'flipped'} at {place}")

    code, log = bench.run(name)
    outcome = "refused" if code else "mended" if not file.exists() or file.read_bytes() != data else "unused"
    assert not code or (key.rpartition("/parts/")[0] in log and file.name in log), log
    for _ in range(3):
        if code:
            assert code == 1, log
            assert "Traceback" not in log, log
            follow_advice(bench, file, log)
            if name == "extend" and not any(bench.work.glob("results/runs/*")):
                bench.run("train")
            code, log = bench.run(name)
    assert code == 0, log
    differences = bench.differences(name)
    view = file.parent.name
    if view in differences and (outcome == "unused" or view == "metrics"):  # rows are missing, and none is wrong
        found, expected = differences.pop(view)
        assert all(row in expected for row in found or [])
        if file.exists() and file.read_bytes() == data:
            assert [key in fault for fault in sql("FROM damage", bench.work / "results")["fault"].to_pylist()] == [True]
            outcome = "reported"
    if outcome == "unused" or not file.exists():  # or it was moved away, and nothing needs it
        differences.pop(key, None)
    assert list(differences) == []
    return outcome


def follow_advice(bench, file, log):
    moved = re.search(r"move (?!it )(\S+) (out of the results|away to have)", log)
    if repair := re.search(r"tc (cache verify .*?--repair)", log):
        code, log = children.run(*shlex.split(repair[1]), cwd=bench.work)
        assert code == 0, log
    elif named := moved or re.search(r"Error: (\S+) .* (Move it|Give --out a new folder)", log):
        remove(bench.work / named[1])
    else:
        assert re.search("move it away|Move it out of the cache", log), log
        file.unlink()


def test_ctrl_c_and_sigterm_say_how_to_go_on(bench, name, trial, draw):
    moments = bench.unbroken(name)[1]
    bench.reset(name)
    moment = moments // 2 if trial < len(BASIC) else draw.randint(1, moments)
    code, log = bench.run(name, moment, [signal.SIGTERM, signal.SIGINT][trial % 2])
    assert "Traceback" not in log
    if code or trial < len(BASIC):  # a run that has taken its last step ends as usual
        assert code == 130, log
        assert "the same command again to go on" in log, log
    if trial < len(BASIC):
        assert ("Saved a checkpoint" in log) == (name == "train")
    bench.finish(name)


# A limit on the size of a file fails a write as a full disk does, in Python, Rust and C++ alike.
@pytest.mark.parametrize(("name", "size"), [("build", 30_000), ("train", 100_000), ("train", 400_000), ("eval", 2500)])
def test_a_full_disk_gives_a_clear_error_and_resumes(bench, name, size):
    bench.unbroken(name)
    bench.reset(name)
    code, log = bench.run(name, limits={resource.RLIMIT_FSIZE: size})
    assert code == 1
    assert "the disk is full" in log
    assert "Free some space" in log
    assert "Traceback" not in log
    assert not list(bench.work.rglob("*.partial"))
    bench.finish(name)


def test_a_checkpoint_outlives_the_failure_of_the_next(tc, commands, monkeypatch):
    def save(tensors, path, save_file=safetensors.torch.save_file, **options):
        if "step-000000006" in str(path) and path.name == "optimizer.safetensors":
            raise OSError(28, "No space left on device")
        save_file(tensors, path, **options)

    monkeypatch.setattr(safetensors.torch, "save_file", save)
    assert "the disk is full" in tc(*commands["train"]).err
    monkeypatch.setattr(safetensors.torch, "save_file", save.__defaults__[0])
    assert "after step 3" in tc(*commands["train"]).err


def test_two_commands_at_once_do_no_damage(bench, name, trial):
    bench.unbroken(name)
    bench.reset(name)
    start = partial(children.running, *bench.commands[name], cwd=bench.work, prepare=partial(prepare, name))
    with start(log="a") as a, start(log="b") as b:
        pass
    for process, log in [(a, Path("a").read_text()), (b, Path("b").read_text())]:
        assert process.exitcode == 0 or (name != "build" and "nother process" in log), log
    if a.exitcode and b.exitcode:  # each held a step that the other came to
        bench.run(name)
    assert list(bench.differences(name)) == []


def test_files_reach_the_disk_before_their_rename_and_the_rename_after_it(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, Path("model").exists())))
    with staged(Path("model")) as draft:
        draft.mkdir()
        (draft / "weights").write_text("new")
    order = [("model/weights", False), ("model", False), (".", True)]
    assert synced == [(Path(name).stat().st_ino, renamed) for name, renamed in order]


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
    assert [path.name for path in Path().iterdir()] == ["model"]
    assert Path("model/weights").read_text() == "old"
