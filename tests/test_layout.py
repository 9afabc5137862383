"""Rules for the source as a whole. `make lint` holds the direction of its imports."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = [
    path
    for part in ("teachercache", "train", "evaluate", "attribution")
    for path in (ROOT / part).rglob("*.py")
    if not path.stem.startswith("__")
]


def test_no_two_modules_or_classes_share_a_name():
    classes = [x.name for path in MODULES for x in ast.parse(path.read_bytes()).body if isinstance(x, ast.ClassDef)]
    tests = [path.stem for path in (ROOT / "tests").rglob("*.py")]  # pytest refuses two of one name
    for names in ([path.stem for path in MODULES], classes, tests):
        assert [name for name, uses in Counter(names).items() if uses > 1] == []


IMPORTING = """
import csv, os, pathlib, pkgutil, importlib, sys
import accelerate, datasets, sklearn.linear_model, transformers.models.gpt2.modeling_gpt2  # these set their own
import torch
state = lambda: (dict(os.environ), csv.field_size_limit(), sys.getrecursionlimit(), torch.get_num_threads())
before = state()
for part in ("teachercache", "teachercache.train", "teachercache.evaluate", "teachercache.attribution"):
    for module in pkgutil.walk_packages(importlib.import_module(part).__path__, f"{part}."):
        importlib.import_module(module.name)
from teachercache.model.loading import load_model
from teachercache.text.readers.tables import read_rows
load_model(sys.argv[1])
assert len(list(read_rows(pathlib.Path("long.csv"), ["text"]))) == 1
assert state() == before
"""


def test_importing_and_reading_change_no_environment_variable_and_no_global_limit(teacher):
    Path("long.csv").write_text("text\n" + "a" * 200_000)
    assert subprocess.run([sys.executable, "-c", IMPORTING, teacher]).returncode == 0


WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(["spacy", "datasets", "openai", "pooch", "sklearn"]))  # as if not installed
sys.path[:0] = sys.argv[3:]
import conftest, gpu_step, speed, test_gpu, teachercache.app
from teachercache.train import DistilConfig, distil
distil(sys.argv[1], sys.argv[2], "student", DistilConfig(size=0.9, minutes=0.5))
"""


def test_the_main_job_and_make_gpu_need_none_of_the_large_packages(teacher, corpus):
    command = [sys.executable, "-c", WITHOUT, teacher, corpus, ROOT / "tests", ROOT / "benchmarks"]
    assert subprocess.run(command).returncode == 0
