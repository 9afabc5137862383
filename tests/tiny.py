"""Tiny random models, and the slow, plain way to run them that the fast paths are tested against."""

from functools import cache
from importlib.resources import files

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from teachercache.batches.batch import collate
from teachercache.batches.ragged import TokenSequence

VOCAB = 400
LINES = (files("teachercache") / "data" / "demo.train").read_text(encoding="utf-8").splitlines()
PAIRS = files("teachercache") / "data" / "demo-pairs.tsv"  # six tasks of ten, in four phenomena

# Wide initial weights give peaked distributions and maps, in which a misplaced target shows.
_COMMON = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": _SHAPE | {"num_key_value_heads": 2},
    "mistral": _SHAPE | {"num_key_value_heads": 2, "sliding_window": 6},
    "qwen2": _SHAPE | {"num_key_value_heads": 2},  # biases in Q, K and V
    "qwen3": _SHAPE | {"num_key_value_heads": 2, "head_dim": 16},  # norms on Q and K
    "smollm3": _SHAPE | {"num_key_value_heads": 2, "no_rope_layer_interval": 2, "pad_token_id": None},
    "gpt_neox": _SHAPE,
    "gemma2": _SHAPE
    | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6, "pad_token_id": None}
    | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
    "granite": _SHAPE | {"logits_scaling": 4.0},
    "phi": _SHAPE,  # a head with a bias
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi, which cannot be packed
    "phimoe": _SHAPE | {"num_key_value_heads": 2, "num_local_experts": 2, "sliding_window": 12},  # hides its window
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
    "bert": _SHAPE,
}


@cache
def _bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(LINES, trainer)
    return bpe.to_str()


def tokenizer(**options):
    special = {"bos_token": "<end>", "eos_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_bpe()), **special | options)


def model(kind="gpt2", seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **_COMMON | ARCHITECTURES[kind] | changes)
    made = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    if (bias := made.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return made


def save(folder, kind="gpt2", seed=0, **changes):
    model(kind, seed, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def sentences(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [TokenSequence(i, i, 0, {"input_ids": rng.integers(1, VOCAB, n + 1)}) for i, n in enumerate(lengths)]


def batch(lengths, seed=0):
    return collate(sentences(lengths, seed))


@torch.no_grad()
def alone(model, input_ids):
    """One sentence through the model's own forward pass: (n, V) log-probabilities and (layers, heads, n, n) maps."""
    output = model(input_ids=torch.as_tensor(input_ids)[None], output_attentions=True)
    return output.logits[0].log_softmax(-1), torch.cat(output.attentions)


@torch.no_grad()
def logprob(model, input_ids, start=1):
    """The summed log-probability of the tokens from `start` on, by the model's own forward pass."""
    ids = torch.as_tensor(input_ids)
    return float(model(input_ids=ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[start - 1 :].sum())


def write_pairs(path, rows, header=("sentence_good", "sentence_bad", "task", "phenomenon")):
    return write_lines(path, ["\t".join(row) for row in [header[: len(rows[0])], *rows]])


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def distance(ours, reference):
    return float((ours - reference).norm() / reference.norm())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
