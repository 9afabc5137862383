"""What a build keeps when it is not told."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tiny
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache
from teachercache.cache import plan
from teachercache.text.tallies import RowCounts

GPT2_MAPS = 144


@pytest.mark.parametrize(
    ("lengths", "reason"),
    [
        pytest.param([12] * 100_000 + [200] * 700 + [1023] * 5, None, id="sentences and a few long lines"),
        pytest.param([47] * 3000 + [200] * 1000 + [1023] * 20, None, id="paragraphs"),
        pytest.param([10] * 50 + [1023], None, id="a small sample with one long line"),
        pytest.param([127] * 500, "long rows", id="windows of documents"),
        pytest.param([10] * 4000 + [1023] * 60, "long rows", id="lines and books"),
        pytest.param([10] * 400_000 + [4095], "long rows", id="one row whose maps fill the memory"),
        pytest.param([60] * 200_000, "so many rows", id="a huge corpus"),
    ],
)
def test_maps_are_kept_where_they_are_cheap(lengths, reason):
    found = plan._why_no_maps(SimpleNamespace(lengths=np.array(lengths), counts=RowCounts()), GPT2_MAPS)
    assert reason in found if reason else found is None


def test_sentences_get_maps_and_both_tails(tc, corpus, teacher):
    text = tiny.write_lines(Path("corpus.txt"), [*tiny.LINES[:20], " ".join(tiny.LINES[:15])])
    assert "Keeping attention maps" in tc("cache", "build", text, "--out=cache", "--teacher", teacher).err
    assert TeacherCache.open("cache").manifest.tails[:2] == ["smooth", "sampled"]
    assert tc("train", "--from-cache=cache", "--kd=attention", "--steps=1").code == 0


def test_conversations_get_maps_only_when_asked(teacher, capsys):
    chats = tiny.write_lines(Path("chats.jsonl"), [json.dumps({"prompt": "The cat", "completion": "sat."})])
    cache = build_cache(chats, "plain", CacheConfig(teacher=teacher))
    assert "for conversations. To train with --kd attention, build with --attention" in capsys.readouterr().err
    assert cache[0].attention is None
    assert cache.manifest.tails[:2] == ["smooth", "sampled"]
    assert build_cache(chats, "asked", CacheConfig(teacher=teacher, attention=True))[0].attention is not None


def test_a_teacher_without_maps_is_cached_without_them(corpus, capsys):
    teacher = tiny.save("teacher", "mamba")
    assert build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=2))[0].attention is None
    assert "the teacher does not have one" in capsys.readouterr().err
    with pytest.raises(TeacherCacheError, match="--no-attention"):
        build_cache(corpus, "asked", CacheConfig(teacher=teacher, limit=2, attention=True))


def test_no_attention_drops_the_maps_and_nothing_else(tc, caches, corpus, teacher):
    tc("cache", "build", corpus, "--out=cache", "--teacher", teacher, "--top-k=8", "--samples=8", "--no-attention")
    whole = TeacherCache.open(caches["smooth"]).manifest
    assert TeacherCache.open("cache").manifest.arrays.keys() == whole.arrays.keys() - {"attention"}


def test_a_huge_corpus_gets_only_a_sampled_tail(corpus, teacher, monkeypatch, capsys):
    monkeypatch.setattr(plan, "SMOOTH_TOKENS", 10)
    assert build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=5)).manifest.best_tail == "sampled"
    assert "Keeping no smooth tail" in capsys.readouterr().err
    assert not Path("cache/head.safetensors").exists()


@pytest.mark.parametrize(
    "choices",
    [{"attention": False, "hidden_bits": 0}, {"layers": "1", "precision": "bf16", "max_length": 8, "long_rows": "cut"}],
)
def test_a_cache_goes_on_with_its_own_choices_unless_others_are_given(corpus, teacher, small_parts, choices):
    begun = build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=20, **choices), "0/2")
    finished = build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=20))
    assert finished.manifest == begun.manifest
    with pytest.raises(TeacherCacheError, match=r"--hidden-bits was \d and is now 4"):
        build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=20, hidden_bits=4))


def test_info_counts_unwanted_rows_by_their_reason(tc, caches, monkeypatch):
    info = TeacherCache.open(caches["bucket"]).info()
    info["rows"]["unwanted"] = {"marked as bad": 1200}
    monkeypatch.setattr("teachercache.cache.stored.StoredCache.info", lambda _: info)
    assert "1,200 marked as bad" in " ".join(tc("cache", "info", caches["bucket"]).out.split())
