"""The test of a mark: do the tokens that a suspect favours, beside the unmarked teacher, have the key's signs?

Each token gets a number g that owes nothing to the key. If the suspect owes nothing to it either, z = s · g / ‖g‖ is a
weighted sum of fair signs, so P(z or more) ≤ exp(−z² / 2) by Hoeffding's inequality, however g was chosen.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

from teachercache.attribution.attribute_options import AttributeConfig
from teachercache.attribution.methods.verdict import Evidence, Finding
from teachercache.batches.batch import collate
from teachercache.batches.ragged import TokenSequence
from teachercache.model.constraints import token_bytes
from teachercache.model.finding import find_model
from teachercache.model.marks import Mark
from teachercache.model.teacher import LocalTeacher
from teachercache.text.tokens import start_token, token_ids

LEVEL = 0.001
LINES = 400  # of the packaged sentences, which both models read
GROUP = 200  # tokens of like frequency, within which differences are centred and scaled
CLIP = 2.5  # spreads
_PIECE = re.compile(r"'(?:s|t|re|ve|m|ll|d)\b| ?[^\W\d_]+|\d| ?[^\s\w]+|\n")  # what most tokenizers keep as one token

Counts = Mapping[bytes, float]


def expected_counts(model: str, config: AttributeConfig, results: str | Path) -> Counts:
    """How often a model expects each spelling, summed over the positions of a fixed text."""
    source = find_model(model, results, None, config.allow_pickle)
    tokenizer = source.tokenizer
    spellings = token_bytes(tokenizer)
    reader = LocalTeacher(source, config.device, "fp32")
    lines = (files("teachercache") / "data" / "demo.train").read_text("utf-8").splitlines()[:LINES]
    rows = [np.array([start_token(tokenizer), *ids]) for ids in token_ids(tokenizer, lines)]
    total = torch.zeros(len(reader.head.weight), dtype=torch.float64)
    for batch in collate([TokenSequence(0, 0, 0, {"input_ids": ids}) for ids in rows]).split(reader.budget):
        hidden = reader.targets(batch).hidden
        assert hidden is not None
        for chunk in reader.head.chunks(hidden.shape[1]):
            total += reader.head.logits(hidden[0, chunk]).softmax(-1).sum(0).cpu()
    counts: dict[bytes, float] = {}
    for spelling, count in zip(spellings, total.tolist(), strict=False):
        counts[spelling] = counts.get(spelling, 0) + count
    return counts


def word_counts(texts: Iterable[str]) -> Counts:
    return Counter(piece.encode() for text in texts for piece in _PIECE.findall(text))


def leanings(suspect: Counts, teacher: Counts, sampled: bool) -> tuple[list[bytes], np.ndarray]:
    """Spellings, and how much the suspect favours each, weighted by how little that varies among their like.

    Counts that are `sampled` from text may be 0.
    """
    floor = 0.5 if sampled else 1e-9
    spellings = sorted(filter(None, suspect.keys() | teacher.keys() if sampled else suspect.keys() & teacher.keys()))
    ours, theirs = (np.array([counts.get(x, 0) for x in spellings], float) + floor for counts in (suspect, teacher))
    ratios = np.log(ours / theirs)
    common = np.sqrt(ours * theirs) if sampled else theirs
    weights = np.zeros(len(spellings))
    for group in np.array_split(np.argsort(-common, kind="stable"), max(len(spellings) // GROUP, 1)):
        centred = ratios[group] - np.median(ratios[group])
        spread = max(centred.std(), 1e-6)
        # A student learns less of a mark in rare tokens, and a few draws show less of it.
        share = common[group].mean() / (common[group].mean() + (5 if sampled else 1e-5 * common.sum()))
        weights[group] = np.clip(centred / spread, -CLIP, CLIP) / spread * share
    return spellings, weights


def judge_mark(mark: Mark, suspect: Counts, teachers: Mapping[str, Counts], sampled: bool) -> Finding:
    """Test the suspect against each unmarked teacher. The p-value pays for taking the best of them."""
    scores = {}
    for name, counts in teachers.items():
        spellings, weights = leanings(suspect, counts, sampled)
        scores[name] = float(mark.signs(spellings) @ weights / max(np.linalg.norm(weights), 1e-30))
    scores = dict(sorted(scores.items(), key=lambda item: -item[1]))
    likeliest, z = next(iter(scores.items()))
    p_value = min(max(len(scores) * math.exp(-(max(z, 0) ** 2) / 2), 1e-300), 1.0)
    named = p_value <= LEVEL
    summary = (
        f"The suspect carries this key's mark (p = {p_value:.2g}), so it learnt from marked data or is marked itself."
        if named
        else f"No mark of this key was found (p = {p_value:.2g}). That does not show that the suspect never learnt "
        f"from {likeliest}: it may have had unmarked data, or too little marked data."
    )
    evidence = [Evidence("overall", name, value, value, value) for name, value in scores.items()]
    finding = Finding(likeliest, [likeliest], scores, p_value, "undecided", None, None, summary, evidence)
    return replace(finding, outcome="named", verdict=likeliest) if named else finding
