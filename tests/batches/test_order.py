from hypothesis import given
from hypothesis import strategies as st

from teachercache.batches.order import EpochOrder


def epoch_order(size, block_size, batch_size, seed, epoch, start=0, rank=0, ranks=1):
    order = EpochOrder(size, block_size, seed, epoch)
    firsts = range(start * batch_size, size, batch_size)
    return (order.share(first, first + batch_size, rank, ranks) for first in firsts)


shapes = st.tuples(st.integers(1, 600), st.sampled_from([1, 2, 16, 128]), st.integers(1, 70), st.integers(0, 2**62))


@given(shapes, st.integers(0, 5))
def test_an_epoch_has_each_sentence_once(shape, epoch):
    size, _, batch_size, _ = shape
    batches = list(epoch_order(*shape, epoch))
    assert sorted(index for batch in batches for index in batch) == list(range(size))
    assert {len(batch) for batch in batches[:-1]} <= {batch_size}


@given(shapes, st.sampled_from([2, 3, 8, 20]))
def test_ranks_split_each_batch_without_changing_it(shape, ranks):
    shares = zip(*(epoch_order(*shape, 0, rank=rank, ranks=ranks) for rank in range(ranks)), strict=True)
    joined = [sorted(index for share in batch for index in share) for batch in shares]
    assert joined == [sorted(batch) for batch in epoch_order(*shape, 0)]


@given(shapes, st.integers(0, 30))
def test_starting_late_skips_exactly_the_earlier_batches(shape, start):
    assert list(epoch_order(*shape, 1, start)) == list(epoch_order(*shape, 1))[start:]


def test_seed_and_epoch_change_the_order_and_a_batch_mixes_blocks():
    firsts = [next(epoch_order(5000, 128, 32, seed, epoch)) for seed, epoch in [(0, 0), (1, 0), (0, 1)]]
    assert len({tuple(batch) for batch in firsts}) == 3
    assert len({index // 128 for index in firsts[0]}) >= 16


def test_a_rank_reads_about_its_share_of_the_blocks():
    blocks = {index // 16 for batch in epoch_order(16_000, 16, 32, 0, 0, rank=1, ranks=4) for index in batch}
    assert len(blocks) <= 1000 / 4 + 8
