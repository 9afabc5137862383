"""An error's advice is followed, and then the command works."""

import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import spacy
import torch
from peft import LoraConfig, get_peft_model

import chats
import runs
import tiny
import writers
from teachercache import CacheConfig, build_cache
from teachercache.cache.store.destination import Destination
from teachercache.results.run_folder import RunFolder

LINEUP = "--teacher a=a.jsonl --teacher b=b.jsonl --limit 20"
COMMANDS = {
    "build": "cache build text.txt --teacher teacher --out NEW --limit 4",
    "train": "train --from-cache bucket --steps 1 --batch-size 2",
    "live": "train --corpus text.txt --teacher teacher --steps 1 --batch-size 2",
    "eval": "eval teacher",
    "generate": "generate text.txt --model teacher --out NEW.jsonl --limit 1 --max-new-tokens 1",
    "compare": "compare hot pickled --allow-pickle",
    "shrink": "shrink teacher text.txt --out NEW --calibration-tokens 64",
    "distil": "distil teacher few.txt --out NEW --size 0.9",
    "sweep": "sweep sweep.toml",
    "report": "report --out NEW",
    "attribute": f"attribute --student c.jsonl {LINEUP} --tagger tagger",
    "weigh": f"attribute --student-model tuned --base-model teacher {LINEUP}",
    "study": f"attribute-study --student a=c.jsonl {LINEUP} --method bow --out NEW",
}
BEFORE = {  # what a row with this word needs to have run
    "taken": ("train", "--name taken"),
    "edited": ("eval", "--pairs pairs.tsv"),
    "scored": ("eval", "--pairs pairs.tsv --name scored"),
    "report": ("sweep", ""),
}
CONDITIONS = {
    "@small-disk": lambda patch: patch.setattr(Destination, "free_bytes", lambda _: 340_000),
    "@full-disk": lambda patch: patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0)),
    "@small-memory": lambda patch: patch.setattr("teachercache.cache.teacher_pass.LARGEST_MAPS", 4000),
    "@torchrun": lambda patch: patch.setenv("WORLD_SIZE", "2"),
    "@no-tracker": lambda patch: patch.setattr("accelerate.tracking.TensorBoardTracker.start", None),
    "@few-answers": lambda patch: patch.setattr("teachercache.attribution.features.answers.MAX_ANSWERS", 20),
}
CASES = Path(__file__).with_name("advice.txt").read_text().splitlines()
ROWS = [[cell.strip() for cell in line.split("|")] for line in CASES if not line.startswith("#")]
WORKED = set()  # many rows lead to the same command, which is run once


@pytest.fixture(scope="module")
def place(tmp_path_factory, teacher, corpus, caches, candidates, tagger):
    root = tmp_path_factory.mktemp("advice")
    answers = {path.name: path for path in candidates.values()}
    for name, path in {"teacher": teacher, "text.txt": corpus, "tagger": tagger, **caches, **answers}.items():
        (root / name).symlink_to(path)
    tiny.save(root / "short", n_positions=8)
    for kind in "mamba", "llama":
        tiny.save(root / kind, kind)
    tiny.save(root / "bloom", "bloom", attention_dropout=0.1)
    tiny.model(bos_token_id=None, eos_token_id=None).save_pretrained(root / "unmarked")
    tiny.tokenizer(bos_token=None, eos_token=None).save_pretrained(root / "unmarked")
    chats.teacher(root / "other")
    for name in "bare", "pickled":
        shutil.copytree(teacher, root / name, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save((model := tiny.model()).state_dict(), root / "pickled/pytorch_model.bin")
    model.transformer.ln_f.bias.data.add_(0.1)
    model.save_pretrained(tiny.save(root / "tuned"))
    for name, dora in {"dora": True, "pickled-adapter": False}.items():
        adapted = get_peft_model(tiny.load(root / "llama"), LoraConfig(use_dora=dora))
        adapted.save_pretrained(root / name, safe_serialization=dora)
    model.transformer.h[0].mlp.c_fc.bias.data.fill_(6e4)  # the next product overflows in fp16
    model.transformer.h[0].mlp.c_proj.weight.data.fill_(1)
    model.half().save_pretrained(tiny.save(root / "hot"))
    build_cache(corpus, root / "cool", CacheConfig(teacher=root / "hot", precision="fp32", limit=4))
    build_cache(corpus, root / "cut", CacheConfig(teacher=teacher, max_length=8, limit=4))
    build_cache(corpus, root / "orphan", CacheConfig(teacher=teacher, limit=4))
    (root / "orphan/manifest.json").unlink()
    spacy.blank("en").to_disk(root / "blank")
    tiny.write_lines(root / "few.txt", tiny.LINES[:10])
    writers.save(root / "long.jsonl", [{"output": "a " * 100_001}, *writers.answers("c", 0, range(20))])
    spanish = "El perro de mi hermana come en la cocina y luego duerme junto al fuego {}."
    writers.save(root / "spanish.jsonl", [{"output": spanish.format(i)} for i in range(20)])
    writers.save(root / "prompts.jsonl", [{"instruction": "Why?"}])
    writers.save(root / "quarel.jsonl", [{"question": "Which is faster? (A) ice (B) sand"}])
    sweep = "corpus = 'few.txt'\nteacher = 'teacher'\ntrain.steps = 1\neval.perplexity = 'text.txt'"
    (root / "sweep.toml").write_text(sweep)
    (root / "results/runs/theirs").mkdir(parents=True)
    (root / "results/runs/theirs/notes.txt").write_text("Mine")
    (root / "latin.txt").write_bytes("Un café.\n".encode("cp1252"))
    (root / "table.csv").write_text("id,body\n1,Dogs bark.\n")
    (root / "a.jinja").write_text(chats.THINKING)
    (root / "mine.jsonl").write_text(json.dumps({"mine": 1}))
    (root / "empty.txt").write_text("\n")
    for name in "edited", "blimp":
        (root / name).mkdir()
    pair = {"sentence_good": "Dogs bark.", "sentence_bad": "Dogs barks.", "linguistics_term": "agreement", "pairID": 0}
    (root / "blimp/adjunct_island.jsonl").write_text(json.dumps(pair | {"UID": "adjunct_island"}))
    tiny.write_pairs(root / "pairs.tsv", [("Dogs bark.", "Dogs barks.")])
    tiny.write_pairs(root / "edited/pairs.tsv", [("Cats purr.", "Cats purrs.")])
    with RunFolder(root / "results", "held").locked():
        yield root


@pytest.fixture
def run(tc, place, monkeypatch, tmp_path):
    """Runs a command of `COMMANDS` with some changes. One that has worked before is not run again."""
    monkeypatch.chdir(place)
    monkeypatch.setattr("teachercache.train.distilling.planning.TRIAL_SHARE", 0)
    monkeypatch.setattr("teachercache.train.distilling.planning.MOST_EPOCHS", 2)
    monkeypatch.setattr("teachercache.train.distilling.text_job._failure", lambda *_: None)  # two steps prove nothing

    def run(command, changes=""):
        words = COMMANDS[command].split()
        changes = shlex.split(changes)
        if changes and changes[0][0] not in "-!@":
            words[2 if command == "build" else 1] = changes.pop(0)
        for word in {word.lstrip("!") for word in changes if word[0] in "-!"}:
            while word in words:
                del words[words.index(word) : words.index(word) + (2 if word[0] == "-" else 1)]
        words = (*words, *(word for word in changes if not word.startswith("!")))
        if words in WORKED:
            return None
        with monkeypatch.context() as patch:
            for condition in CONDITIONS.keys() & words:
                CONDITIONS[condition](patch)
            new = str(tmp_path / str(hash(words)))
            outcome = tc(*(word.replace("NEW", new) for word in words if word not in CONDITIONS), "--json")
        if outcome.code:
            return outcome.err[outcome.err.index("Error: ") :]
        WORKED.add(words)

    return run


@pytest.mark.parametrize(("command", "wrong", "advice", "right"), ROWS, ids=[" ".join(row[:2]) for row in ROWS])
def test_following_the_advice_works(run, command, wrong, advice, right):
    for word, before in BEFORE.items():
        assert word not in f"{command} {wrong} {right}" or not run(*before)
    error = run(command, wrong)
    assert error
    assert re.search(advice, error)
    assert not run(command, right)


def test_a_run_without_a_model_says_why(tc, run, monkeypatch):
    assert "lower --lr" in run("train", "--lr 1e30 --steps 3 --name diverged")
    refusal = tc("eval", "diverged", "--pairs", "pairs.tsv").err
    assert "NaN or infinite" in refusal
    assert "lower --lr" in refusal
    assert "Wait" not in refusal
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        runs.crash_at(patch, 1)
        run("train", "--name stopped")
    with RunFolder("results", "stopped").locked():
        assert "Wait for it" in tc("eval", "stopped", "--pairs", "pairs.tsv").err
    assert "Run the same `tc train` command" in tc("eval", "stopped", "--pairs", "pairs.tsv").err
    assert not run("train", "--name stopped")
    assert tc("eval", "stopped", "--pairs", "pairs.tsv").code == 0


@pytest.mark.parametrize("cause", ["cannot be read", "is damaged", "has no weights"])
def test_faulty_weights_are_not_taken_for_pickled_ones(tc, teacher, corpus, cause):
    shutil.copytree(teacher, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    if cause == "cannot be read":  # a mode of 0 would not stop root
        Path("model/model.safetensors").symlink_to("gone")
    elif cause == "is damaged":
        Path("model/model.safetensors").write_bytes((teacher / "model.safetensors").read_bytes()[:-1])
    refusal = tc("eval", "model", "--perplexity", corpus).err
    assert cause in refusal
    assert "--allow-pickle" not in refusal


def test_a_cell_that_another_sweep_holds_has_not_failed(tc, teacher, corpus):
    Path("s.toml").write_text(f"corpus = '{corpus}'\nteacher = '{teacher}'\ncache.limit = 4\ntrain.steps = 1")
    with RunFolder("results", "s").locked():
        held = tc("sweep", "s.toml")
    assert held.code == 1
    assert "When it ends, run the same command" in held.err
    assert "failed" not in held.out + held.err
    assert tc("sweep", "s.toml").code == 0


def test_an_incomplete_cache_names_the_shard_that_finishes_it(tc, teacher, corpus, small_parts):
    build = ["cache", "build", corpus, "--teacher", teacher, "--out", "c"]
    train = ["train", "--from-cache", "c"]
    tc(*build, "--shard", "0/2")
    [shard] = re.findall(r"with each of --shard (\S+)\.", tc(*train).err)
    assert tc(*build, "--shard", shard).code == tc(*train, "--steps", 1).code == 0
