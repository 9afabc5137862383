import gc
import json
import os
import re
import sys
import tempfile
from collections import Counter
from functools import cache
from typing import NamedTuple

import pytest
import torch
import typer
from huggingface_hub.constants import HF_HOME
from hypothesis import settings

import tiny
from teachercache import CacheConfig, build_cache
from teachercache.__main__ import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=2000)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tensors are too small to share, and the tests run two at a time
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the same for the processes that they start
_user_cache = tempfile.TemporaryDirectory()  # for what commands keep in the user's cache. Models stay where they are
os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=_user_cache.name)
os.fsync = os.fstat  # only a power cut could tell, and a slow disk would double the time of the tests
gc.freeze()  # or each full collection walks all that was imported
gc.set_threshold(50_000)  # building models and configs makes many short-lived objects
_get_command = cache(typer.main.get_command)  # making it takes longer than many a command


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=0, help="stress every command, with this many kills in all")


def pytest_terminal_summary(terminalreporter, config):
    """The table of `make stress`: how many trials of each command passed, and what they met."""
    trials = Counter()
    for report in [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]:
        if config.getoption("kills") and (found := re.search(r"test_kills.py::test_(\w+)\[(\w+)", report.nodeid)):
            trials[*found.groups(), report.outcome, *dict(report.user_properties).values()] += 1
    for kind, number in sorted(trials.items()):
        terminalreporter.write_line(f"{number:4}  {'  '.join(kind)}")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Sixty lines, some of one token."""
    return tiny.write_lines(tmp_path_factory.mktemp("text") / "corpus.txt", [*tiny.LINES[:57], "a", "I", "."])


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    return tiny.write_lines(tmp_path_factory.mktemp("text") / "held-out.txt", tiny.LINES[-20:])


@pytest.fixture(scope="session")
def caches(tmp_path_factory, teacher, corpus):
    """The folders of one corpus's caches, by the form of their tail. Tests must not change them."""
    root = tmp_path_factory.mktemp("caches")
    forms = {
        "smooth": {"attention": True},
        "sampled": {"attention": True, "hidden_bits": 0},
        "exact": {"attention": True, "exact": True},
        "bucket": {"attention": False, "hidden_bits": 0, "samples": 0},
    }
    for name, options in forms.items():
        config = CacheConfig(**{"teacher": teacher, "top_k": 8, "samples": 8, "device": "cpu"} | options)
        build_cache(corpus, root / name, config)
    return {name: root / name for name in forms}


@pytest.fixture
def small_parts(monkeypatch):
    """Blocks of two sentences, and so parts of sixteen."""
    monkeypatch.setattr("teachercache.batches.order.MAX_BLOCK", 2)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def tc(monkeypatch, capsys):
    """Runs the command in this process. An exception that would print a traceback fails the test."""

    monkeypatch.setattr(typer.main, "get_command", _get_command)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tc", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def tagger(tmp_path_factory):
    import writers  # which needs spaCy, and a GPU machine may have none

    return writers.save_tagger(tmp_path_factory.mktemp("tagger"))


@pytest.fixture(scope="session")
def candidates(tmp_path_factory):
    """Four unrelated writers' answers to the same prompts."""
    import writers

    root = tmp_path_factory.mktemp("candidates")
    return {name: writers.save(root / f"{name}.jsonl", writers.answers(name, name)) for name in "abcd"}
