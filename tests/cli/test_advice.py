"""An error's advice is followed, and then the command works."""

# ruff: noqa: E501 (a case is one line)

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import chats
import runs
import tiny
from teachercache import CacheConfig, build_cache
from teachercache.results.run_folder import RunFolder

FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9]")
COMMANDS = {
    "build": "cache build text.txt --teacher teacher --out NEW --limit 4",
    "train": "train --from-cache bucket --steps 1 --batch-size 2",
    "live": "train --corpus text.txt --teacher teacher --steps 1 --batch-size 2",
    "eval": "eval teacher",
    "generate": "generate text.txt --model teacher --out NEW.jsonl --limit 1 --max-new-tokens 1",
    "compare": "compare hot pickled --allow-pickle",
    "shrink": "shrink teacher text.txt --out NEW --calibration-tokens 64",
}
# The command | what is added to make it fail | words of the error | what is added instead, by its advice.
# A flag that is given again replaces the first, and one with ! in front is taken out.
CASES = """
build | --shard 2/2 | as in 0/4 | --shard 0/4
build | --top-k 401 | Lower it |
build | --layers 0 --no-attention | only one |
build | --layers 2 | as in 0,1 | --layers 0,1
build | --skip 60 | Lower it |
build | --overlap 2 | needs --long-rows split | --overlap 2 --long-rows split
build | --text-column a --messages-column b | only one |
build | --encoding base64 | Try utf-8 |
build | --encoding idna | Try utf-8 |
build | latin.txt | --encoding cp1252 | latin.txt --encoding cp1252
build | table.csv | --text-column | table.csv --text-column body
build | --teacher mamba | with --no-attention | --teacher mamba --no-attention
build | --teacher unmarked | Pass --no-bos | --teacher unmarked --no-bos
build | --teacher short | Use --max-length 8 | --teacher short --max-length 8
build | --teacher pickled | pass --allow-pickle | --teacher pickled --allow-pickle
build | --teacher hot --limit 5 | --precision fp32 | --teacher hot --limit 5 --precision fp32
build | --out teacher | new or empty folder for --out |
build | --out bucket | choose another --out |
build | --chat-template gone.jinja | no such file |
build | --template-var thinking=true | give a template with --chat-template | --template-var thinking=true --chat-template a.jinja
build | --chat-template teacher | Give a .jinja file | --template-var thinking=true --chat-template a.jinja
train | --retokenize --student other --pretrained --lora 2 | Leave out --lora | --retokenize --student other --pretrained
train | --from-cache bucket --from-cache ./bucket | same cache. Give it once |
train | --lora 2 | Add --pretrained | --lora 2 --pretrained
train | --mix 1,2 | a weight above 0 for each of 1 cache |
train | --from-cache bucket --from-cache bucket | Give it once |
train | --from-cache teacher | is not a cache |
train | --corpus text.txt | not both |
train | --epochs 1 | not both |
train | --alpha-ce 0 --kd none | use --kd logits | --alpha-ce 0 --kd logits
train | --cooldown 0.2 | Add --schedule wsd | --cooldown 0.2 --schedule wsd
train | --patience 1 | Give it with --validation | --patience 1 --validation text.txt
train | --eval-every 1 | --pairs | --eval-every 1 --pairs pairs.tsv
train | --retokenize | with --student and --pretrained | --retokenize --student other --pretrained
train | --student other --pretrained | --retokenize | --retokenize --student other --pretrained
train | --student tiny --pretrained | Leave out --pretrained | --student tiny
train | --student teacher/config.json --pretrained | leave out --pretrained | --student teacher/config.json
train | --student bare --pretrained | no weights.* leave out --pretrained | --student bare
train | --student short | build a new cache with --max-length 8 | --student short --from-cache cut
train | --from-cache cut --max-length 128 | Leave it out | --from-cache cut
train | --kd both | Use --kd logits |
train | --tail sampled | Use --tail bucket |
train | --divergence jsd | with --exact | --divergence jsd --from-cache exact
train | --divergence jsd --from-cache exact --tail drop | Leave out --tail | --divergence jsd --from-cache exact
train | --alpha-hidden 1 | built with --exact | --alpha-hidden 1 --from-cache exact
train | --from-cache exact --kd both --student bloom | Pass --dropout 0 | --from-cache exact --kd both --student bloom --dropout 0
train | --sentences 61 | has 1 to 60 |
train | --extend --name none | leave out --extend | --name none
train | --name taken --lr 0.5 | choose another --name | --lr 0.5
train | --name taken --steps 2 | give --extend | --name taken --steps 2 --extend
train | --name held | choose another --name |
train | --device cuda:99 | Choose from: auto |
train | --lr 1e30 --steps 3 | a lower --lr |
live | --tail bucket | train from a cache | !--corpus !--teacher --from-cache bucket
live | --mix 1 | give each with --from-cache | !--corpus !--teacher --from-cache bucket
live | --sentences 61 | has 1 to 60 | --sentences 60
live | --student short | Use --max-length 8 | --student short --max-length 8
live | --teacher hot | teacher's output .* fp16. Build a cache with --precision fp32 | !--corpus !--teacher --from-cache cool
eval | | Nothing to score | --pairs pairs.tsv
eval | --pairs pairs.tsv --teacher teacher | with --blimp | --blimp blimp --teacher teacher
eval | --blimp edited | Give the folder with files such as | --blimp blimp --teacher teacher
eval | --pairs pairs.tsv --perplexity empty.txt | leave out --perplexity | --pairs pairs.tsv
eval | --perplexity text.txt --window 9999 | Use 1024 or less | --perplexity text.txt --window 1024
eval | --pairs edited/pairs.tsv | Pass --rescore | --pairs edited/pairs.tsv --rescore
eval | --perplexity text.txt --name taken | another --name | --perplexity text.txt --window 1024
compare | | give --blimp, --zorro, --linzen or --pairs | --pairs pairs.tsv
generate | --omit-field seed | Leave them out |
generate | --out a.txt | End the name in .jsonl |
generate | --out mine.jsonl | choose another --out |
generate | --max-new-tokens 9999 | Lower --max-new-tokens |
shrink | | any of --layers | --layers 1
shrink | --size 0.01 | The smallest is --size 0.705 | --size 0.705
shrink | --layers 3 | at most that | --layers 1
shrink | --heads 1 | Use --layers | --layers 1
shrink | --layers 1 --out teacher | Give --out a new folder | --layers 1
"""
ROWS = [[cell.strip() for cell in line.split("|")] for line in CASES.strip().splitlines()]
WORKED = set()  # many rows lead to the same command, which is run once


@pytest.fixture(scope="module")
def place(tmp_path_factory, teacher, corpus, caches):
    root = tmp_path_factory.mktemp("advice")
    for name, path in {"teacher": teacher, "text.txt": corpus, **caches}.items():
        (root / name).symlink_to(path)
    tiny.save(root / "short", n_positions=8)
    tiny.save(root / "mamba", "mamba")
    tiny.save(root / "bloom", "bloom", attention_dropout=0.1)
    tiny.model(bos_token_id=None, eos_token_id=None).save_pretrained(root / "unmarked")
    tiny.tokenizer(bos_token=None, eos_token=None).save_pretrained(root / "unmarked")
    chats.teacher(root / "other")
    for name in "bare", "pickled":
        shutil.copytree(teacher, root / name, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save((model := tiny.model()).state_dict(), root / "pickled/pytorch_model.bin")
    model.transformer.h[0].mlp.c_fc.bias.data.fill_(6e4)  # the next product overflows in fp16
    model.transformer.h[0].mlp.c_proj.weight.data.fill_(1)
    model.half().save_pretrained(tiny.save(root / "hot"))
    build_cache(corpus, root / "cool", CacheConfig(teacher=root / "hot", precision="fp32", limit=4))
    build_cache(corpus, root / "cut", CacheConfig(teacher=teacher, max_length=8, limit=4))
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

    def run(command, changes=""):
        words, changes = COMMANDS[command].split(), shlex.split(changes)
        if changes and not changes[0].startswith(("-", "!")):
            words[words.index("text.txt")] = changes.pop(0)
        for flag in {word.lstrip("!") for word in changes} & set(filter(FLAG.match, words)):
            del words[words.index(flag) : words.index(flag) + 2]
        words = (*words, *(word for word in changes if not word.startswith("!")))
        if words in WORKED:
            return None
        outcome = tc(*(word.replace("NEW", str(tmp_path / str(hash(words)))) for word in words), "--json")
        if outcome.code:
            return outcome.err[outcome.err.index("Error: ") :]
        WORKED.add(words)

    return run


@pytest.mark.parametrize(("command", "wrong", "advice", "right"), ROWS, ids=[" ".join(row[:2]) for row in ROWS])
def test_following_the_advice_works(run, command, wrong, advice, right):
    for word, before in [("taken", ("train", "--name taken")), ("edited", ("eval", "--pairs pairs.tsv"))]:
        assert word not in wrong or not run(*before)
    error = run(command, wrong)
    assert error and re.search(advice, error)
    assert not run(command, right)


def test_a_run_without_a_model_says_why(tc, run, monkeypatch):
    assert "lower --lr" in run("train", "--lr 1e30 --steps 3 --name diverged")
    refusal = tc("eval", "diverged", "--pairs", "pairs.tsv").err
    assert "NaN or infinite" in refusal and "lower --lr" in refusal and "Wait" not in refusal
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        runs.crash_at(patch, 1)
        run("train", "--name stopped")
    with RunFolder("results", "stopped").locked():
        assert "Wait for it" in tc("eval", "stopped", "--pairs", "pairs.tsv").err
    assert "Run the same `tc train` command" in tc("eval", "stopped", "--pairs", "pairs.tsv").err
    assert not run("train", "--name stopped") and tc("eval", "stopped", "--pairs", "pairs.tsv").code == 0


@pytest.mark.parametrize("cause", ["cannot be read", "is damaged", "has no weights"])
def test_faulty_weights_are_not_taken_for_pickled_ones(tc, teacher, corpus, cause):
    shutil.copytree(teacher, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    if cause == "cannot be read":  # a mode of 0 would not stop root
        Path("model/model.safetensors").symlink_to("gone")
    elif cause == "is damaged":
        Path("model/model.safetensors").write_bytes((teacher / "model.safetensors").read_bytes()[:-1])
    refusal = tc("eval", "model", "--perplexity", corpus).err
    assert cause in refusal and "--allow-pickle" not in refusal


def test_a_cell_that_another_sweep_holds_has_not_failed(tc, teacher, corpus):
    Path("s.toml").write_text(f"corpus = '{corpus}'\nteacher = '{teacher}'\ncache.limit = 4\ntrain.steps = 1")
    with RunFolder("results", "s").locked():
        held = tc("sweep", "s.toml")
    assert held.code == 1 and "When it ends, run the same command" in held.err and "failed" not in held.out + held.err
    assert tc("sweep", "s.toml").code == 0


def test_an_incomplete_cache_names_the_shard_that_finishes_it(tc, teacher, corpus, small_parts):
    build, train = ["cache", "build", corpus, "--teacher", teacher, "--out", "c"], ["train", "--from-cache", "c"]
    tc(*build, "--shard", "0/2")
    [shard] = re.findall(r"with each of --shard (\S+)\.", tc(*train).err)
    assert tc(*build, "--shard", shard).code == tc(*train, "--steps", 1).code == 0
