import json
import weakref
from pathlib import Path

import pytest
import torch

import tiny
from accelerators import memory_for
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.generation import GenerateConfig, generate
from teachercache.runtime import memory
from teachercache.runtime.memory import PassSize

CPU = torch.device("cpu")


def test_a_real_failure_to_allocate_halves_the_pass_and_frees_its_tensors():
    held = []
    size = PassSize(64, CPU, "Fix it.")

    def work(tokens):
        assert all(reference() is None for reference in held)
        activations = torch.ones(1)
        held.append(weakref.ref(activations))
        return len(torch.empty(2**58 if tokens > 10 else tokens)) * activations

    assert size.attempt(work, tokens=40, shortest=5) == size.tokens == 10
    assert len(held) == 3
    with pytest.raises(TeacherCacheError, match=r"cpu ran out of memory on a single row\. Fix it\."):
        PassSize(64, CPU, "Fix it.").attempt(work, tokens=40, shortest=20)
    with pytest.raises(RuntimeError, match="must match"):
        size.attempt(lambda _: torch.ones(2) + torch.ones(3), 40, 5)


def test_the_limit_of_an_enclosing_cgroup_counts(monkeypatch):
    Path("groups/job/step").mkdir(parents=True)
    Path("groups/job/memory.max").write_text("12345\n")
    Path("groups/job/step/memory.max").write_text("max\n")
    Path("own").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_GROUPS", Path("groups"))
    monkeypatch.setattr(memory, "_OWN_GROUP", Path("own"))
    assert memory.free_bytes(CPU) == 12345


def test_a_build_goes_on_with_smaller_passes_and_fails_only_at_one_row(caches, corpus, teacher, capsys):
    whole = TeacherCache.open(caches["smooth"])
    config = CacheConfig(teacher=teacher, top_k=8, samples=8)
    longest = whole.manifest.longest
    with memory_for(longest - 1), pytest.raises(TeacherCacheError, match=r"single row\. .*--max-length"):
        build_cache(corpus, "cache", config)
    with memory_for(longest):
        cache = build_cache(corpus, "cache", config)
    assert "ran out of memory. Going on with passes of" in capsys.readouterr().err
    for ours, theirs in zip(cache, whole, strict=True):
        torch.testing.assert_close(ours.probs(), theirs.probs(), atol=1e-3, rtol=0)
        torch.testing.assert_close(ours.attention, theirs.attention, atol=1e-3, rtol=0)


@pytest.mark.parametrize("measure", ["perplexity", "agreement", "alignment"])
def test_scores_stay_the_same_when_memory_runs_out(measure, caches, corpus, teacher, capsys):
    Path("blimp").mkdir()
    for task in range(4):
        pairs = [{"sentence_good": x, "sentence_bad": x[1:]} for x in tiny.LINES[3 * task : 3 * task + 3]]
        tiny.write_lines(Path(f"blimp/{task}.jsonl"), map(json.dumps, pairs))
    inputs = {"perplexity": {"perplexity": corpus}, "agreement": {"from_cache": caches["exact"]}}
    config = EvalConfig(**inputs.get(measure, {"blimp": "blimp", "teacher": teacher}))
    student = tiny.save("student", seed=1)
    expected = getattr(evaluate(student, config, "plenty"), measure)
    expected = {name: pytest.approx(x, rel=1e-4) if isinstance(x, float) else x for name, x in expected.items()}
    with memory_for(TeacherCache.open(caches["exact"]).manifest.longest):
        assert getattr(evaluate(student, config, "little"), measure) == expected
    assert "ran out of memory" in capsys.readouterr().err
    with memory_for(16), pytest.raises(TeacherCacheError, match="single row"):
        evaluate(student, config, "none")


def test_answers_stay_the_same_when_memory_runs_out(teacher, capsys):
    prompts = tiny.write_lines(Path("prompts.txt"), tiny.LINES[:9])
    config = GenerateConfig(max_new_tokens=3)
    generate(teacher, prompts, "plenty.jsonl", config, "plenty")
    with memory_for(70):
        generate(teacher, prompts, "little.jsonl", config, "little")
    assert "ran out of memory" in capsys.readouterr().err
    assert Path("little.jsonl").read_text() == Path("plenty.jsonl").read_text()
    with memory_for(3), pytest.raises(TeacherCacheError, match="single row"):
        generate(teacher, prompts, "none.jsonl", config, "none")
