"""A teacher on the Hub, as the Hub's client keeps it offline: a folder for each commit, and a file for each branch."""

import re
import shutil
from pathlib import Path

import pytest

import tiny

FIRST = "a" * 40
SECOND = "b" * 40


@pytest.fixture
def push(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    repository = Path("hub/models--owner--teacher")
    (repository / "refs").mkdir(parents=True)

    def commit(name, seed):
        tiny.save(repository / "snapshots" / name, seed=seed)
        (repository / "refs/main").write_text(name)

    return commit


def test_the_commit_is_recorded_and_outlives_its_branch(tc, push, corpus):
    build = ["cache", "build", corpus, "--out=cache", "--teacher=owner/teacher", "--limit=4"]
    push(FIRST, seed=0)
    assert tc(*build, "--json").json["teacher"]["revision"] == FIRST
    sound = tiny.contents(Path("cache"))
    train = ["train", "--from-cache=cache", "--revision=main", "--steps=1"]
    assert tc(*train).code == 0
    push(SECOND, seed=1)
    assert f"--revision was fixed at '{FIRST}'" in tc(*train).err
    for named in ([], ["--teacher=owner/teacher"]):
        shutil.rmtree("cache/parts/00000/tail")
        assert tc("cache", "verify", "cache", "--repair", *named).code == 0
        assert tiny.contents(Path("cache")) == sound

    shutil.rmtree("cache/parts/00000")
    code, _, err = tc(*build)
    assert code == 1
    assert "checkpoint changed" in err
    assert tc(*build, *re.search(r"--revision \w+", err)[0].split()).code == 0
    assert tiny.contents(Path("cache")) == sound
