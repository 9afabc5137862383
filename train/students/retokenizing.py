"""Giving a pretrained student the teacher's tokenizer."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from teachercache.text.tokens import token_ids


@torch.no_grad()
def retokenize(model: PreTrainedModel, own: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> int:
    """Rebuild a model's embeddings and head for a new tokenizer. Gives how many tokens the two have in common.

    A shared token keeps its rows. Any other gets the mean rows of the pieces into which the old tokenizer splits it.
    """
    pieces = _pieces(own, new)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    rows = [{name: _mean_rows(x, pieces) for name, x in layer.named_parameters(recurse=False)} for layer in layers]
    model.resize_token_embeddings(len(new), mean_resizing=False)
    for layer, values in zip((model.get_input_embeddings(), model.get_output_embeddings()), rows, strict=True):
        for name, parameter in layer.named_parameters(recurse=False):
            parameter.copy_(values[name])
    model.get_input_embeddings().padding_idx = model.config.get_text_config().pad_token_id = None
    return sum(len(each) == 1 for each in pieces)


def _pieces(own: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> list[list[int]]:
    """For each new token, the old ids that spell it."""
    # A token is decoded after another, or a tokenizer would drop the space that it starts with.
    [lead] = token_ids(new, ["a"])
    vocabulary = own.get_vocab()
    texts = new.batch_decode([[*lead, i] for i in range(len(new))], clean_up_tokenization_spaces=False)
    texts = [text.removeprefix(new.decode(lead)) for text in texts]
    [anchor] = token_ids(own, ["\ue000"])
    spelt = token_ids(own, ["\ue000" + text for text in texts])
    roles = {new.bos_token_id: own.bos_token_id, new.eos_token_id: own.eos_token_id}
    pieces = []
    for i, (token, ids) in enumerate(zip(new.convert_ids_to_tokens(range(len(new))), spelt, strict=True)):
        same = vocabulary.get(token, roles.get(i))
        pieces.append([same] if same is not None else ids[len(anchor) :] or ids)
    return pieces


def _mean_rows(table: Tensor, pieces: list[list[int]]) -> Tensor:
    """(old, ...) rows to (new, ...) rows."""
    ids = torch.tensor([i for each in pieces for i in each])
    sizes = torch.tensor([len(each) for each in pieces])
    means = torch.nn.functional.embedding_bag(ids, table.reshape(len(table), -1), sizes.cumsum(0) - sizes, mode="mean")
    return means.reshape(len(pieces), *table.shape[1:])
