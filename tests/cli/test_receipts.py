"""A command with nothing to do answers without torch, and only while its files are as they were."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from platformdirs import user_cache_path

import tiny

WITHOUT_TORCH = """
import shlex, sys
from teachercache.__main__ import main
for command in sys.argv[1:]:
    sys.argv = ["tc", *shlex.split(command)]
    try:
        main()
    except SystemExit as ended:
        print("exit", ended.code)
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""
BUILD, TRAIN = "cache build corpus.txt --out cache --teacher teacher", "train --from-cache cache --steps 1 --name run"


@pytest.fixture
def finished(tc, teacher):
    shutil.copytree(teacher, "teacher")
    tiny.write_lines(Path("corpus.txt"), tiny.LINES[:5])
    return [tc(*command.split()).out for command in (BUILD, TRAIN)]


def test_finished_work_and_misspelt_paths_need_no_torch(tc, finished):
    Path("s.toml").write_text(
        'corpus = "corpus.txt"\nteacher = "teacher"\ntrain.steps = 1\neval.perplexity = "corpus.txt"'
    )
    first = [*finished, tc("sweep", "s.toml").out, tc("cache", "info", "cache").out]
    misspelt = ["train --from-cache cach", "train --corpus a.txt", "eval run --blimp b", "shrink run a.txt --out o"]
    commands = [BUILD, TRAIN, "sweep s.toml", "cache info cache", *misspelt, "generate a.txt --model run --out a.jsonl"]
    again = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *commands], capture_output=True, text=True)
    assert again.returncode == 0, again.stderr
    assert again.stdout == "".join(f"{out}exit 0\n" for out in first) + "exit 1\n" * 5


@pytest.mark.parametrize(
    ("command", "file", "said"),
    [
        (BUILD, "corpus.txt", "corpus.txt changed"),
        (BUILD, "teacher/model.safetensors", "checkpoint changed"),
        (TRAIN, "results/runs/run/model/model.safetensors", "damaged or was edited"),
    ],
)
def test_an_edit_that_keeps_the_size_and_the_date_is_seen(tc, finished, command, file, said):
    before, data = Path(file).stat(), bytearray(Path(file).read_bytes())
    data[-4] ^= 1
    Path(file).write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    code, _, err = tc(*command.split())
    assert code == 1 and said in err


def test_a_lost_part_is_built_and_a_damaged_receipt_is_ignored(tc, finished):
    shutil.rmtree("cache/parts/00000")
    assert "Writing 1 of 1" in tc(*BUILD.split()).err
    [receipt] = (
        x for x in (user_cache_path("teachercache") / "receipts").iterdir() if str(Path.cwd()) in x.read_text()
    )
    receipt.write_text(receipt.read_text().replace('"steps": 1', '"steps": 7'))
    assert tc(*TRAIN.split()).out == finished[1]
