import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from teachercache import PackedModel, TeacherCacheError
from teachercache.evaluate.perplexity import windows
from teachercache.evaluate.scorer import Scorer, Span


@pytest.fixture(scope="module", params=["gpt2", "llama", "gpt_neox", "gemma2", "phi", "bloom"])
def models(request):
    return PackedModel(tiny.model(request.param)), tiny.model(request.param)


# With three tokens, texts share prefixes, contain one another and repeat.
texts = st.lists(st.tuples(st.lists(st.integers(1, 3), min_size=2, max_size=10), st.integers(1, 3)), max_size=8)


@given(texts=texts, budget=st.sampled_from([1, 12, 1000]))
def test_shared_prefixes_score_like_texts_one_by_one(models, texts, budget):
    packed, plain = models
    spans = [Span(tuple(ids), start) for ids, start in texts]
    expected = [tiny.logprob(plain, *span) for span in spans]
    assert Scorer(packed, tiny.tokenizer(), budget=budget).logprobs(spans) == pytest.approx(expected, abs=1e-3)


def test_the_head_in_chunks_gives_the_same_sums(monkeypatch):
    scorer = Scorer(PackedModel(tiny.model()), tiny.tokenizer())
    spans = [Span(tuple(each.arrays["input_ids"].tolist()), 2) for each in tiny.sentences([9, 3, 14, 2])]
    whole = scorer.logprobs(spans)
    monkeypatch.setattr(type(scorer.head), "chunks", lambda _, n: [slice(i, min(i + 5, n)) for i in range(0, n, 5)])
    assert scorer.logprobs(spans) == pytest.approx(whole, abs=1e-4)


def test_a_shared_prefix_is_computed_once():
    model = tiny.model()
    scorer = Scorer(PackedModel(model), tiny.tokenizer())
    widths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].numel()))
    scorer.logprobs([Span((0, 1, 2, 3, 4, 5)), Span((0, 7)), Span((0, 1, 2, 3, 6, 5))])
    assert widths == [6]


def test_nan_and_unknown_tokens_are_refused():
    model = tiny.model()
    scorer = Scorer(PackedModel(model), tiny.tokenizer())
    with pytest.raises(TeacherCacheError, match="gives the id 400"):
        scorer.logprobs([Span((0, tiny.VOCAB))])
    torch.nn.init.constant_(model.transformer.ln_f.bias, torch.nan)
    with pytest.raises(TeacherCacheError, match="NaN"):
        scorer.logprobs([Span((0, 1))])


@given(length=st.integers(1, 60), window=st.integers(2, 20))
def test_windows_score_each_token_once_with_enough_context(length, window):
    spans = list(windows(range(length), window))
    assert [token for span in spans for token in span.ids[span.start :]] == list(range(1, length))
    assert all(len(span.ids) - 1 <= window for span in spans)
    assert all(span.start >= window / 2 for span in spans[1:])
