"""The methods of Wadhwa et al. that run a model: a BERT classifier, BERTScore, and perplexity under a candidate."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from teachercache.attribution.attribute_options import MethodOptions
from teachercache.evaluate.perplexity import DEFAULT_WINDOW, windows
from teachercache.evaluate.scorer import Scorer
from teachercache.model.finding import find_model
from teachercache.model.loading import load_encoder, load_tokenizer
from teachercache.runtime.devices import autocast, choose_device, has_fast_bf16
from teachercache.runtime.terminal import progress
from teachercache.text.tokens import start_token, token_ids

BATCH_SIZE = 16
EPOCHS = 3
LEARNING_RATE = 3e-5


class _Encoder:
    def __init__(self, config: MethodOptions, labels: int | None = None) -> None:
        self.device = choose_device(config.device)
        self.model: PreTrainedModel = load_encoder(config.bert_model, config.allow_pickle, labels).to(self.device)
        self._tokenizer = load_tokenizer(config.bert_model)
        self._length = min(config.bert_tokens, self._tokenizer.model_max_length)

    def encode(self, texts: Sequence[str]) -> Any:
        options = {"padding": True, "truncation": True, "max_length": self._length, "return_tensors": "pt"}
        return self._tokenizer(list(texts), **options).to(self.device)


def by_bert(config: MethodOptions, train: Sequence[str], labels: np.ndarray, test: Sequence[str]) -> np.ndarray:
    """Classify by fine-tuning the whole encoder, with AdamW and a learning rate that decays linearly to 0."""
    torch.manual_seed(config.seed)
    encoder = _Encoder(config, int(labels.max()) + 1)
    model = encoder.model
    device = encoder.device
    batches = [rows.tolist() for _ in range(EPOCHS) for rows in torch.randperm(len(train)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    balance = torch.tensor(1 / np.bincount(labels), dtype=torch.float32, device=device)

    def logits(texts: Sequence[str]) -> Tensor:
        with autocast(device, "bf16" if has_fast_bf16(device) else "fp32"):
            return model(**encoder.encode(texts)).logits.float()

    model.train()
    with progress("Training BERT", len(batches), "steps") as advance:
        for rows in batches:
            targets = torch.as_tensor(labels[rows], device=device)
            F.cross_entropy(logits([train[i] for i in rows]), targets, balance).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            advance(1)
    model.eval()
    with torch.no_grad():
        parts = [logits(test[start : start + BATCH_SIZE]) for start in range(0, len(test), BATCH_SIZE)]
    return torch.cat(parts).softmax(-1).cpu().numpy()


@torch.no_grad()
def bertscores(config: MethodOptions, groups: Sequence[tuple[Sequence[str], Sequence[str]]]) -> list[np.ndarray]:
    """For each prompt, the F1 of each suspect's answer with each candidate's: (suspects, candidates).

    As in Zhang et al. (2020), without idf or rescaling. The layer is three quarters of the way up, which gives their
    choice for BERT (9) and DistilBERT (5).
    """
    encoder = _Encoder(config)
    scores = []
    layer = math.ceil(0.75 * encoder.model.config.num_hidden_layers)
    with progress("BERTScore", len(groups), "prompts") as advance:
        for ours, theirs in groups:
            batch = encoder.encode([*ours, *theirs])
            hidden = F.normalize(encoder.model(**batch, output_hidden_states=True).hidden_states[layer], dim=-1)
            tokens = [states[real.bool()] for states, real in zip(hidden, batch["attention_mask"], strict=True)]
            scores.append(np.array([[_f1(a @ b.T) for b in tokens[len(ours) :]] for a in tokens[: len(ours)]]))
            advance(1)
    return scores


def _f1(cosines: Tensor) -> float:
    """BERTScore F1 from token cosines. The special first and last tokens can be matched, but are not scored."""
    precision = cosines[1:-1].amax(1).mean()
    recall = cosines[:, 1:-1].amax(0).mean()
    return float((2 * precision * recall / (precision + recall)).nan_to_num())


def mean_logprobs(model: str, texts: Sequence[str], config: MethodOptions, results: str | Path) -> np.ndarray:
    """Each text's mean log-probability per token, without its prompt. This is minus the log of its perplexity."""
    source = find_model(model, results, allow_pickle=config.allow_pickle)
    scorer = Scorer.frozen(source.load(), source.tokenizer, config.device)
    start = start_token(scorer.tokenizer)
    window = min(scorer.context or DEFAULT_WINDOW, DEFAULT_WINDOW)
    rows = token_ids(scorer.tokenizer, texts)
    owners, spans = zip(*((i, s) for i, ids in enumerate(rows) for s in windows((start, *ids), window)), strict=True)
    with progress(f"Perplexity under {model}", len(texts), "answers") as advance:
        sums = np.bincount(owners, scorer.logprobs(spans, lambda share: advance(share * len(texts))), len(texts))
    return sums / np.maximum([len(ids) for ids in rows], 1)
