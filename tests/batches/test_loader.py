from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tiny
from teachercache import CacheConfig, TeacherCache, build_cache
from teachercache.cache.store.folder import Folder
from teachercache.model.layouts import square_maps


@pytest.fixture
def reads(monkeypatch):
    """Counts the requests and the bytes read of each array."""
    requests = Counter()
    sizes = Counter()
    read = Folder.read

    def counted(folder, file, *bounds):
        data = read(folder, file, *bounds)
        if "/c/" in file:
            requests[file.split("/")[2]] += 1
            sizes[file.split("/")[2]] += len(data)
        return data

    monkeypatch.setattr(Folder, "read", counted)
    return requests, sizes


def test_in_a_second_epoch_every_target_belongs_to_its_sentence(corpus, teacher, small_parts):
    cache = build_cache(corpus, "cache", CacheConfig(teacher=teacher))
    model = tiny.load(teacher)
    first, second = (list(cache.loader(7, seed=3, epoch=epoch)) for epoch in (0, 1))
    assert first[0].indices.tolist() != second[0].indices.tolist()
    pieces = [piece for batch in second for piece in batch.split(1)]
    assert sorted(int(piece.indices) for piece in pieces) == list(range(len(cache)))
    for piece in pieces:
        logprobs, maps = tiny.alone(model, piece.input_ids[0])
        assert torch.equal(piece.labels[0], cache[int(piece.indices)].input_ids[1:])
        assert piece.position_ids[0].tolist() == list(range(len(logprobs)))
        for ids, stored in [(piece.top_ids, piece.top_logprobs), (piece.tail_ids, piece.tail_logprobs)]:
            torch.testing.assert_close(stored[0], logprobs.gather(1, ids[0]), atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(square_maps(piece.attention, len(logprobs)).float(), maps, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_started_after_the_parent_has_read_give_each_sentence_once(caches):
    cache = TeacherCache.open(caches["sampled"])
    expected = [batch.indices.tolist() for batch in cache.loader(8)]
    workers = DataLoader(cache.loader(8), batch_size=None, num_workers=2, timeout=60)
    assert [batch.indices.tolist() for batch in workers] == expected


def test_only_the_arrays_asked_for_are_read(caches, reads):
    batch = next(iter(TeacherCache.open(caches["exact"]).loader(logits=False)))
    assert batch.top_ids is None
    assert batch.attention is not None
    assert set(reads[0]) == {"records", "input_ids", "attention"}


def test_a_shuffled_epoch_reads_whole_blocks_and_little_else(teacher, reads):
    text = tiny.write_lines(Path("a.txt"), tiny.LINES * 5)
    cache = build_cache(text, "cache", CacheConfig(teacher=teacher, max_length=16, long_rows="cut"))
    assert sum(len(batch.indices) for batch in cache.loader()) == 3500
    requests, sizes = reads
    assert requests["attention"] < 3500 / 50
    assert sizes["attention"] < 2 * cache.info()["arrays"]["attention"]["bytes"]


def test_a_subset_is_the_same_under_every_seed(caches):
    cache = TeacherCache.open(caches["bucket"])
    for seed in (0, 1):
        assert sorted(i for batch in cache.loader(8, seed, sentences=20) for i in batch.indices) == list(range(20))


@pytest.mark.parametrize(("size", "ranks"), [(1, 1), (7, 1), (50, 1), (3, 4)])
def test_whole_blocks_collate_as_single_rows_do(corpus, teacher, small_parts, size, ranks):
    cache = build_cache(corpus, "cache", CacheConfig(teacher=teacher, max_length=8, long_rows="cut"))
    loaders = (cache.loader(size, attention=x, rank=ranks - 1, ranks=ranks) for x in (False, True))
    for ours, plain in zip(*loaders, strict=True):
        assert torch.equal(ours.indices, plain.indices)
        assert torch.equal(ours.lengths, plain.lengths)
        for name in plain.tensors().keys() - {"attention"}:
            torch.testing.assert_close(getattr(ours, name), getattr(plain, name), atol=0, rtol=0)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12))
@example([12, 12, 8, 8])
def test_an_arranged_batch_has_the_same_rows_in_no_more_passes(lengths):
    batch = tiny.batch(lengths)
    before, after = ({int(x.indices): x.labels.tolist() for x in each.split(1)} for each in (batch, batch.arranged(20)))
    passes = [len(list(each.split(20))) for each in (batch, batch.arranged(20))]
    assert before == after
    assert passes[1] <= passes[0]
    assert lengths != [12, 12, 8, 8] or passes == [3, 2]
