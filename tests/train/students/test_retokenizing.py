import pytest
import torch
from transformers import AutoTokenizer

import chats
import tiny
from teachercache import TeacherCacheError
from teachercache.train import TrainConfig, train


@pytest.mark.parametrize("kind", ["gpt2", "phi"])  # a tied head, and one of its own with a bias
def test_a_shared_token_keeps_its_rows_and_a_new_one_is_the_mean_of_its_pieces(caches, kind):
    own = chats.tokenizer(None)
    new = tiny.tokenizer()
    (before := tiny.model(kind, vocab_size=len(own))).save_pretrained("bytes")
    own.save_pretrained("bytes")
    options = {"from_cache": caches["bucket"], "student": "bytes", "pretrained": True, "steps": 1, "lr": 0}
    with pytest.raises(TeacherCacheError, match="give it that one with --retokenize"):
        train(TrainConfig(**options))
    folder = train(TrainConfig(retokenize=True, **options)).model
    after = tiny.load(folder)
    assert AutoTokenizer.from_pretrained(folder).get_vocab() == new.get_vocab()
    assert after.config.vocab_size == len(new)
    for text in ("a", " the", "<end>"):
        [token] = new.encode(text)
        pieces = own.encode("<eos>" if text == "<end>" else text)
        for layer in ("get_input_embeddings", "get_output_embeddings"):
            for ours, theirs in zip(*(getattr(model, layer)().parameters() for model in (after, before)), strict=True):
                torch.testing.assert_close(ours[token], theirs[pieces].mean(0))
