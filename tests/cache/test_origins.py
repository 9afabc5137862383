"""A cache holds no more of a path than its last name, and its inputs are still found where it was built."""

import json
import shutil
from pathlib import Path

import pytest

import tiny
from teachercache import CacheConfig, TeacherCache, build_cache, repair_cache

TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


@pytest.fixture
def private(teacher, monkeypatch):
    """The teacher's folder, after a build whose every input lies in clients/north."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("home").absolute()))
    folder = Path(shutil.copytree(teacher, "clients/north/tuned")).absolute()
    for name in ("config.json", "tokenizer_config.json", "generation_config.json"):
        settings = json.loads((folder / name).read_text())
        settings |= {"_name_or_path": str(folder), "merged_from": [str(folder), "clients/north/base"]}
        (folder / name).write_text(json.dumps(settings))
    corpus = tiny.write_lines(Path("clients/north/mail.txt"), tiny.LINES[:3])
    template = tiny.write_lines(Path("clients/north/chat.jinja"), [TEMPLATE])
    build_cache(corpus, "cache", CacheConfig(teacher=folder, chat_template=template))
    return folder


def test_no_file_names_a_folder_and_a_moved_cache_is_still_repaired(private, monkeypatch):
    sound = tiny.contents(Path("cache"))
    assert [name for name, data in sound.items() if b"north" in data or bytes(Path.cwd()) in data] == []
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("../cache").rename("moved")
    cache = TeacherCache.open("moved")
    assert cache.manifest.teacher.name == "tuned"
    assert cache.manifest.sources[0].name == "mail.txt"
    assert cache.teacher_location == str(private)
    shutil.rmtree("moved/parts/00000/tail")
    repair_cache("moved")
    assert tiny.contents(Path("moved")) == sound


def test_on_another_machine_a_folder_of_the_same_name_counts_only_with_the_same_weights(private):
    shutil.rmtree("home")
    assert "not found" in TeacherCache.open("cache").teacher_location
    shutil.copytree(private, "tuned")
    shutil.copy(tiny.save(Path("other"), seed=1) / "model.safetensors", "tuned")
    assert "not found" in TeacherCache.open("cache").teacher_location
    shutil.copy(private / "model.safetensors", "tuned")
    assert TeacherCache.open("cache").teacher_location == str(Path("tuned").absolute())
