"""Chat tokenizers with a token for each byte, tiny teachers that have them, and conversations."""

import json
import re
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

import tiny
from teachercache.text.sequences import read_sequences
from teachercache.text.text_layout import TextLayout
from teachercache.text.text_options import TextOptions

_TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}END{% endfor %}"
_TURNS += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
PLAIN = _TURNS.replace("END", "<|end|>\n")  # no BOS, tools or reasoning, and it ends no turn with EOS
MARKERS = _TURNS.replace("END", "")  # no end of turn, as in GLM
DATED = "<|system|>{{ strftime_now('%d %b %Y') }}" + PLAIN
THINKING = PLAIN.replace("{% endif %}", "{% if thinking %}<think>\n{% endif %}{% endif %}")


def tokenizer(template=PLAIN, merges=(), **special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    bpe = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, list(merges)))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    markers = re.findall(r"<[|\uff5c][^<>{}\s'\"]+[|\uff5c]>|<\w+_of_turn>", template or "")
    bpe.add_special_tokens(
        sorted({"<eos>", "<bos>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>", *markers})
    )
    return PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=template, **{"eos_token": "<eos>"} | special)


def teacher(folder, template=PLAIN, stops=("<eos>", "<|end|>"), **changes):
    words = tokenizer(template)
    config = {"vocab_size": len(words), "bos_token_id": None, "eos_token_id": words.eos_token_id}
    model = tiny.model("llama", **config | changes)
    ids = words.convert_tokens_to_ids(list(stops))
    model.generation_config = GenerationConfig(eos_token_id=ids, do_sample=True, temperature=0.6)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def write(rows, name="chats.jsonl"):
    return tiny.write_lines(Path(name), map(json.dumps, rows))


def corpus(path, words=None, stops=(), **options):
    words = words or tokenizer()
    layout = TextLayout(words, TextOptions(**options), tuple(words.convert_tokens_to_ids(list(stops))))
    return read_sequences([path], layout)


def answers(ids, mask):
    """Each run of targets in a sequence, with all the ids before it."""
    edges = np.flatnonzero(np.diff([0, *map(int, mask), 0])) + 1
    return [(list(ids[:start]), list(ids[start:stop])) for start, stop in edges.reshape(-1, 2)]


def targets(read):
    """Every target of a corpus with what stands before it, as ids, by row and then by length."""
    found = []
    for sequence in read.read(0, len(read)):
        mask = sequence.arrays.get("target_mask", np.arange(sequence.length) >= sequence.target_start)
        found += [(sequence.source_row, *each) for each in answers(sequence.arrays["input_ids"].tolist(), mask)]
    return [each[1:] for each in sorted(found, key=lambda each: (each[0], len(each[1])))]


def texts(read):
    return [tuple(map(read.layout.tokenizer.decode, pair)) for pair in targets(read)]
