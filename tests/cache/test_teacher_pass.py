import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tiny
from accelerators import META, one_device
from teachercache import CacheConfig, TeacherCache, build_cache
from teachercache.cache import sampling, teacher_pass
from teachercache.model import layouts
from teachercache.model.finding import ModelSource
from teachercache.model.teacher import LocalTeacher
from teachercache.runtime import fast_paths

LARGEST = sampling.largest


def pass_on_meta(kind, fast, monkeypatch):
    """The calls of a teacher pass on the meta device. The probes need values, so the teacher moves there after them."""
    teacher = LocalTeacher(ModelSource(str(tiny.save("teacher", kind))), torch.device("cpu"), layers=(1,))
    teacher.device = META
    teacher.head = teacher.model.to(META).head
    monkeypatch.setattr(sampling, "trusted", lambda *_: fast)
    corpus = SimpleNamespace(read=lambda *_: tiny.sentences([3, 20, 1]))
    with one_device() as calls:
        running = teacher_pass.TeacherPass(teacher, corpus, CacheConfig(top_k=2, samples=2, exact=True))
        targets = running._targets(corpus.read())
    assert {"hidden", "attention", "tail_ids"} < targets.keys()
    assert all(x.is_meta for x in targets.values())
    return calls


@pytest.mark.parametrize(("kind", "fast"), [("gpt2", True), ("llama", False), ("gemma2", True)])
def test_a_pass_keeps_to_its_device_and_avoids_what_mps_gets_wrong(kind, fast, monkeypatch):
    for function, tensors in pass_on_meta(kind, fast, monkeypatch):
        assert all(x.numel() < 2 * sampling.WINDOWS for x in tensors), f"{function} would copy a huge view"
        assert function is not torch.ops.aten.mm.out or tensors[-1].is_contiguous()


def test_attention_follows_its_layer_to_another_device(monkeypatch):
    monkeypatch.setattr(layouts, "send", lambda tensor, _: tensor)
    assert pass_on_meta("llama", True, monkeypatch)


def test_a_tensor_left_on_the_host_would_be_caught(monkeypatch):
    monkeypatch.setattr(sampling, "send", lambda tensor, _: tensor)
    with pytest.raises(RuntimeError, match="two devices"):
        pass_on_meta("gpt2", True, monkeypatch)


@pytest.mark.parametrize(
    ("name", "broken"),
    [("largest", lambda values, k: LARGEST(values[:, :-500], k)), ("largest", None), ("aligned_linear", None)],
)
def test_a_broken_sampler_is_switched_off_with_one_line(name, broken, caches, corpus, teacher, monkeypatch, capsys):
    assert sampling.check_sampler(torch.device("cpu"))
    monkeypatch.setattr(fast_paths, "_verdicts", {})
    monkeypatch.setattr(f"teachercache.{'cache.sampling' if name == 'largest' else 'model.head'}.{name}", broken)
    cache = build_cache(corpus, "cache", CacheConfig(teacher=teacher, top_k=8, samples=8, hidden_bits=0, device="cpu"))
    assert capsys.readouterr().err.count("Warning: going on without the fast sampler") == 1
    for ours, theirs in zip(cache, TeacherCache.open(caches["sampled"]), strict=True):
        torch.testing.assert_close(ours.probs(), theirs.probs(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("flags", [["--attention", "--dry-run"], ["--attention"]])
def test_maps_that_no_memory_holds_are_refused_before_the_weights_load(tc, flags):
    tiny.model(n_layer=12, n_head=12, n_embd=12, n_positions=8192).config.save_pretrained("teacher")
    tiny.tokenizer().save_pretrained("teacher")
    book = tiny.write_lines(Path("book.txt"), [" ".join(tiny.LINES)])
    code, _, err = tc("cache", "build", book, "--teacher", "teacher", "--out", "out", "--max-length=8192", *flags)
    assert code == 1
    assert re.search(r"144 attention maps .* 9\.7 GB to store .* --no-attention", err)


def test_the_limit_on_maps_follows_the_free_memory(tc, corpus, teacher, monkeypatch):
    monkeypatch.setattr(teacher_pass, "free_bytes", lambda _: 5000)
    command = ["cache", "build", corpus, "--teacher", teacher, "--out", "out", "--dry-run"]
    assert "may take 1.0 kB here" in tc(*command).err
    assert tc(*command, "--no-attention").code == 0


def test_a_build_needs_nothing_that_windows_lacks(corpus, teacher, monkeypatch):
    monkeypatch.delattr("os.pread")
    assert len(list(build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=5)))) == 5
