"""On the real GPT-2, whose logits lie far from zero. The first run downloads it."""

import gzip
import json
from pathlib import Path

import pytest
import torch

import tiny
from teachercache import CacheConfig, PackedModel, build_cache, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.train import LossConfig, distillation_loss

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="module")
def gpt2():
    return tiny.load(DEFAULT_TEACHER)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    root = tmp_path_factory.mktemp("gpt2")
    return build_cache(tiny.write_lines(root / "a.txt", [*tiny.LINES[:4], "Yes"]), root / "c", CacheConfig(exact=True))


def test_the_cache_holds_what_gpt2_says(cache, gpt2):
    for record in cache:
        logprobs, maps = tiny.alone(gpt2, record.input_ids[:-1])
        torch.testing.assert_close(record.top_logprobs, logprobs.topk(32).values, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(record.attention.float(), maps, atol=1e-3, rtol=0)
        assert torch.nn.functional.kl_div(record.probs().log(), logprobs, log_target=True, reduction="batchmean") < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-4), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize("tail", ["exact", "sampled", "bucket"])
@torch.no_grad()
def test_gpt2_has_no_loss_against_itself(cache, gpt2, tail, dtype, tolerance):
    batch = next(iter(cache.loader()))
    student = PackedModel(gpt2)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        output = student(batch, attention=True)
    losses = distillation_loss(output, batch, LossConfig(kd="both", tail=tail))
    assert abs(losses.logit_kl) < tolerance
    assert losses.attention_loss < tolerance


@pytest.mark.skipif(not (DATA / "reference").is_dir(), reason="needs BLiMP and minicons' scores in ../shared/data")
@pytest.mark.slow
def test_gpt2_scores_blimp_as_minicons_does():
    lines = (DATA / "reference" / "gpt2_blimp_first10.jsonl").read_text().splitlines()
    reference = {(row["UID"], int(row["pairID"])): row for row in map(json.loads, lines)}
    Path("blimp").mkdir()
    for file in (DATA / "blimp").glob("*.gz"):
        Path("blimp", file.stem).write_bytes(b"\n".join(gzip.decompress(file.read_bytes()).splitlines()[:10]))
    *phenomena, whole = evaluate(DEFAULT_TEACHER, EvalConfig(blimp="blimp", device="cpu")).scores
    assert (len(phenomena), whole.n, whole.accuracy, whole.partial) == (12, 670, 558 / 670, True)
    for row in sql("FROM pair_scores").to_pylist():
        theirs = reference[row["task"], row["item"]]
        assert row["good_logprob"] == pytest.approx(theirs["logprob_good"], abs=2e-3)
        assert row["bad_logprob"] == pytest.approx(theirs["logprob_bad"], abs=2e-3)
