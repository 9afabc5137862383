import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import children
import tiny
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, estimate_cache
from teachercache.batches.batch import collate
from teachercache.cache import sizing
from teachercache.cache.build import write_cache
from teachercache.cache.sizing import trial_pass
from teachercache.cache.store.parts import PartWriter
from teachercache.model.finding import ModelSource
from teachercache.model.teacher import LocalTeacher
from teachercache.model.text_settings import layout_of
from teachercache.text.sequences import read_sequences
from teachercache.text.text_layout import TextLayout


def parts(folder):
    return tiny.contents(Path(folder, "parts"))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox", "gemma2", "granite", "phi", "bloom"])
def test_targets_are_the_teachers_own_output(kind, corpus):
    folder = tiny.save("teacher", kind)
    cache = build_cache(corpus, "cache", CacheConfig(teacher=folder, exact=True, limit=12))
    model = tiny.load(folder)
    lines = corpus.read_text().splitlines()
    assert len(cache) == 12
    for record in cache:
        assert cache.tokenizer.decode(record.input_ids) == "<end>" + lines[record.source_row]
        logprobs, maps = tiny.alone(model, record.input_ids[:-1])
        torch.testing.assert_close(record.top_logprobs, logprobs.topk(32).values, atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(record.top_logprobs, logprobs.gather(1, record.top_ids), atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(record.probs(), logprobs.exp(), atol=1e-3, rtol=0)
        torch.testing.assert_close(record.attention.float(), maps, atol=1e-3, rtol=0)


def test_maps_are_real_though_the_teacher_asks_for_sdpa(corpus):
    model = tiny.model(attn_implementation="sdpa")
    model.save_pretrained("teacher")
    tiny.tokenizer().save_pretrained("teacher")
    record = build_cache(corpus, "cache", CacheConfig(teacher="teacher", layers="1", limit=1))[0]
    maps = record.attention.float()
    assert torch.equal(maps, maps.tril())
    torch.testing.assert_close(maps.sum(-1), torch.ones(maps.shape[:-1]), atol=2e-3, rtol=0)
    torch.testing.assert_close(maps, tiny.alone(tiny.load("teacher"), record.input_ids[:-1])[1][1:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("form", ["sampled", "bucket"])
def test_the_stored_distribution_keeps_the_top_and_sums_to_one(caches, form):
    for record in TeacherCache.open(caches[form]):
        probs = record.probs()
        torch.testing.assert_close(probs.sum(-1), torch.ones(len(probs)))
        torch.testing.assert_close(probs.gather(1, record.top_ids), record.top_logprobs.exp(), atol=1e-3, rtol=0)


def test_the_tail_sample_approaches_the_teacher_over_seeds(teacher):
    text = tiny.write_lines(Path("one.txt"), tiny.LINES[:1])
    configs = [CacheConfig(teacher=teacher, top_k=4, hidden_bits=0, seed=seed) for seed in range(16)]
    records = [build_cache(text, f"cache{config.seed}", config)[0] for config in configs]
    truth = tiny.alone(tiny.load(teacher), records[0].input_ids[:-1])[0].exp()
    samples = torch.stack([record.probs() for record in records])
    # Without bias, 16 samples have a quarter of the error of one.
    assert tiny.distance(samples.mean(0), truth) < tiny.distance(samples[0], truth) / 3


def test_ids_above_65535_survive(corpus):
    folder = tiny.save("teacher", vocab_size=70_000, n_embd=8)
    record = build_cache(corpus, "cache", CacheConfig(teacher=folder, limit=1))[0]
    expected = tiny.alone(tiny.load(folder), record.input_ids[:-1])[0].topk(32).values
    assert record.top_ids.max() > 65_535
    torch.testing.assert_close(record.probs().gather(1, record.top_ids).log(), expected, atol=1e-2, rtol=0)


def test_a_top_k_of_the_whole_vocabulary(corpus, teacher):
    record = build_cache(corpus, "cache", CacheConfig(teacher=teacher, top_k=tiny.VOCAB, limit=1))[0]
    expected = tiny.alone(tiny.load(teacher), record.input_ids[:-1])[0].exp()
    torch.testing.assert_close(record.probs(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("stored", "expected"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16")])
def test_precision_follows_the_checkpoint(corpus, stored, expected):
    tiny.model("llama").to(stored).save_pretrained("teacher")
    tiny.tokenizer().save_pretrained("teacher")
    cache = build_cache(corpus, "cache", CacheConfig(teacher="teacher", exact=True, limit=1))
    assert cache.info()["options"]["precision"] == expected
    truth = tiny.alone(tiny.load("teacher").float(), cache[0].input_ids[:-1])[0].exp()
    assert tiny.distance(cache[0].probs(), truth) < 0.2


def test_shards_in_any_order_equal_one_build(corpus, teacher, small_parts):
    config = CacheConfig(teacher=teacher)
    build_cache(corpus, "whole", config)
    build_cache(corpus, "sharded", config, "2/3")
    assert build_cache(corpus, "sharded", config, "0/3").info()["missing_parts"] == [1]
    with pytest.raises(TeacherCacheError, match="incomplete: it lacks 1 of 4 parts"):
        TeacherCache.open("sharded")
    build_cache(corpus, "sharded", config, "1/3")
    assert parts("sharded") == parts("whole")


def die_in_the_third_part():
    def finish(part, finish=PartWriter.finish):
        return os.kill(os.getpid(), signal.SIGKILL) if part._number == 2 else finish(part)

    PartWriter.finish = finish


def test_a_killed_build_resumes_and_then_refuses_an_edited_corpus(corpus, teacher, small_parts):
    shutil.copy(corpus, "corpus.txt")
    config = CacheConfig(teacher=teacher)
    command = ["cache", "build", "corpus.txt", "--out", "cache", "--teacher", teacher]
    assert children.run(*command, prepare=die_in_the_third_part)[0] == -signal.SIGKILL
    first_part = Path("cache/parts/00000/manifest.json").stat()
    build_cache("corpus.txt", "cache", config)
    build_cache("corpus.txt", "unbroken", config)
    assert parts("cache") == parts("unbroken")
    assert Path("cache/parts/00000/manifest.json").stat().st_mtime_ns == first_part.st_mtime_ns

    Path("corpus.txt").write_text(corpus.read_text().replace("The", "A", 1))
    with pytest.raises(TeacherCacheError, match=r"the corpus file corpus\.txt changed"):
        build_cache("corpus.txt", "cache", config)
    assert parts("cache") == parts("unbroken")


def test_other_options_or_weights_are_named(corpus, teacher):
    build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=2))
    with pytest.raises(TeacherCacheError, match="--top-k was 32 and is now 8"):
        build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=2, top_k=8))
    with pytest.raises(TeacherCacheError, match="the teacher's checkpoint changed"):
        build_cache(corpus, "cache", CacheConfig(teacher=tiny.save("other", seed=1), limit=2))


def test_a_folder_of_other_files_is_left_alone(corpus, teacher):
    Path("notes.txt").write_text("mine")
    with pytest.raises(TeacherCacheError, match="exists and is not a cache"):
        build_cache(corpus, ".", CacheConfig(teacher=teacher))
    assert tiny.contents(Path()) == {"notes.txt": b"mine"}


def test_the_estimate_is_near_the_built_size(teacher):
    text = tiny.write_lines(Path("a.txt"), tiny.LINES)
    config = CacheConfig(teacher=teacher)
    assert estimate_cache(text, config).bytes == pytest.approx(build_cache(text, "c", config).info()["bytes"], rel=0.1)


def test_a_build_that_will_not_fit_writes_nothing(corpus, teacher, monkeypatch):
    monkeypatch.setattr("teachercache.cache.store.destination.Destination.free_bytes", lambda _: 50_000)
    with pytest.raises(TeacherCacheError, match=r"needs about .* has 50.0 kB free"):
        build_cache(corpus, "cache", CacheConfig(teacher=teacher))
    assert not Path("cache").exists()


def test_twenty_thousand_sentences_make_ten_parts(teacher):
    text = tiny.write_lines(Path("a.txt"), ["The cat"] * 20_000)
    assert estimate_cache(text, CacheConfig(teacher=teacher)).parts >= 10


def test_pickled_weights_load_only_when_asked(corpus):
    model = tiny.model()
    model.config.save_pretrained("teacher")
    tiny.tokenizer().save_pretrained("teacher")
    torch.save(model.state_dict(), "teacher/pytorch_model.bin")
    with pytest.raises(TeacherCacheError, match="--allow-pickle"):
        build_cache(corpus, "cache", CacheConfig(teacher="teacher"))
    assert len(build_cache(corpus, "cache", CacheConfig(teacher="teacher", allow_pickle=True, limit=3))) == 3


class Replaying:
    """A teacher with no model, as a server would be: it gives only a top k and its tail, from another cache."""

    head = None
    device = torch.device("cpu")
    precision = "fp32"
    fingerprint = "replayed"
    budget = 1024
    prefix = None
    weights_dtype = torch.float32

    def __init__(self, cache):
        self._cache = cache
        self.shape = cache.teacher

    def find_prefix(self, sample):
        pass

    def targets(self, batch):
        rows = [self._cache.read(i, i + 1, ["slot_ids", "slot_logprobs", "tail"])[0] for i in batch.indices.tolist()]
        return collate(rows, self.shape)


def test_any_teacher_that_gives_targets_can_be_cached(caches, corpus, teacher):
    original = TeacherCache.open(caches["bucket"])
    source = ModelSource(str(teacher))
    config = CacheConfig(top_k=8, samples=0)
    sequences = read_sequences([corpus], TextLayout(source.tokenizer, config))
    for ours, theirs in zip(write_cache(Replaying(original), source, sequences, "copy", config), original, strict=True):
        assert torch.equal(ours.probs(), theirs.probs())


@pytest.fixture
def live(corpus, teacher):
    """A loaded teacher, its source and a corpus that is read."""
    source = ModelSource(str(teacher))
    sequences = read_sequences([corpus], layout_of(source, CacheConfig()))
    return LocalTeacher(source, "cpu", layers=(0, 1)), source, sequences


def test_a_stall_in_the_trial_does_not_slow_the_estimate(live, monkeypatch):
    def seconds_a_token(*clock):
        monkeypatch.setattr(sizing, "time", SimpleNamespace(monotonic=iter(clock).__next__))
        return trial_pass(*live, CacheConfig())[0]

    assert seconds_a_token(0, 9, 9, 10) == seconds_a_token(0, 1, 1, 10) == seconds_a_token(0, 1, 1, 2) > 0


def test_live_objects_give_the_cache_that_paths_give_with_nothing_loaded_again(caches, live, monkeypatch):
    monkeypatch.delattr(ModelSource, "load")
    config = CacheConfig(top_k=8, samples=8)
    cache = write_cache(*live, "cache", config)
    assert parts("cache") == parts(caches["smooth"])
    assert trial_pass(*live, config)[1] == pytest.approx(cache.info()["bytes_per_token"], rel=0.1)
    assert write_cache(*live, "plain", CacheConfig(attention=False))[0].attention is None


def test_two_jobs_that_share_a_teacher_and_a_cache_both_work(corpus, teacher):
    command = ["cache", "build", corpus, "--out=cache", "--teacher", teacher]
    with children.running(*command) as first, children.running(*command) as second:
        first.join(120)
    assert first.exitcode == 0
    assert second.exitcode == 0
    assert TeacherCache.open("cache").verify() == {}
