"""What each release stored must open, whole, in this one. `fixtures/make.py` wrote the archives."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, repair_cache, sql
from teachercache.batches.batch import NO_TARGET
from teachercache.cache.store import manifest
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.options import option
from teachercache.results import run_folder
from teachercache.train import TrainConfig, train
from teachercache.train.run import checkpoints
from teachercache.train.train_options import ResolvedConfig

ARCHIVES = sorted((Path(__file__).parent / "fixtures").glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def expected(request):
    shutil.unpack_archive(request.param)
    return json.loads(Path("expected.json").read_bytes())


def assert_same_records(expected, tolerance, only_targets=False):
    cache = TeacherCache.open("cache")
    assert cache.verify() == {}
    assert [batch.indices.tolist() for batch in cache.loader(5, seed=2, epoch=1)] == expected["order"]
    for record, then in zip(cache, expected["records"], strict=True):
        assert record.input_ids.tolist() == then["input_ids"]
        assert record.target_mask.tolist() == then.get("target_mask", [True] * len(record.top_ids))
        places = record.target_mask if only_targets else slice(None)
        for name in ("top_ids", "top_logprobs"):
            now = getattr(record, name)[places]
            torch.testing.assert_close(now, torch.tensor(then[name])[places].to(now.dtype), atol=tolerance, rtol=0)
        for name, now in {"probs": record.probs()[-1, :20], "attention": record.attention[..., -1, :].float()}.items():
            torch.testing.assert_close(now, torch.tensor(then[name]), atol=tolerance, rtol=0)


def test_the_current_versions_have_a_fixture():
    versions = (module.FORMAT_VERSION for module in (manifest, checkpoints, run_folder))
    name = "cache-{}-checkpoint-{}-results-{}".format(*versions)
    assert name in [path.stem for path in ARCHIVES]


def test_a_cache_reads_the_same_and_counts_as_built(expected):
    before = tiny.contents(Path("cache"))
    build_cache(expected.get("corpus", "corpus.txt"), "cache", CacheConfig(**expected["build"]))
    assert tiny.contents(Path("cache")) == before
    assert_same_records(expected, 1e-6)


def test_a_repair_draws_the_same_tail(expected):
    then = next(iter(TeacherCache.open("cache").loader()))
    shutil.rmtree("cache/parts/00000/tail")
    repair_cache("cache")
    targets = then.labels != NO_TARGET  # a repair stores nothing for a prompt's positions
    assert torch.equal(next(iter(TeacherCache.open("cache").loader())).tail_ids[targets], then.tail_ids[targets])
    assert_same_records(expected, 1e-2, only_targets=True)


def test_every_view_has_its_rows(expected):
    for view, columns in expected["views"].items():
        names = ", ".join(f'"{name}"' for name in columns)
        assert (
            json.loads(json.dumps(sql(f"SELECT {names} FROM {view} ORDER BY ALL").to_pydict(), default=str)) == columns
        )


def test_a_checkpoint_resumes_to_the_same_losses_and_a_model_scores_the_same(expected, capsys):
    resumed = train(TrainConfig(**expected["train"]))
    assert "after step 3" in capsys.readouterr().err
    query = "SELECT value FROM metrics WHERE run = ? ORDER BY step, name"
    ours, theirs = (sql(query, parameters=[run])["value"].to_pylist() for run in (resumed.run, "finished"))
    assert ours == pytest.approx(theirs, rel=1e-3)
    evaluate(resumed.run, EvalConfig(pairs="pairs.tsv"))
    ours, theirs = sql("SELECT good_logprob FROM pair_scores WHERE run != 'teacher'")["good_logprob"].to_pylist()
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_newer_checkpoint_is_refused_and_kept(expected):
    [state] = Path("results").rglob("step-*/state.json")
    state.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(TeacherCacheError, match=r"format version 99\. Upgrade"):
        train(TrainConfig(**expected["train"]))
    assert state.exists()


def test_a_chat_cache_of_format_1_trains_and_names_the_step_to_take_where_it_cannot_be_built_on():
    """828717a made this archive from a folder of Alpaca rows with a chat teacher."""
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "layouts" / "first.zip")
    options = json.loads(Path("options.json").read_bytes())
    cache = TeacherCache.open("cache")
    assert cache.verify() == {}
    assert (
        cache.tokenizer.decode(cache[0].input_ids) == "<eos><|user|>Name it.<|end|>\n<|assistant|>A pear.<|end|><eos>"
    )
    assert train(TrainConfig(from_cache="cache", batch_size=1)).steps == 1
    shutil.rmtree("cache/parts/00000")
    with pytest.raises(TeacherCacheError, match=r"has format 1.* use teachercache at commit 901a3f5"):
        build_cache("corpus", "cache", CacheConfig(**options["build"]))
    with pytest.raises(TeacherCacheError, match="has format 1"):
        repair_cache("cache")


def test_an_option_that_is_added_later_loses_no_stored_run(monkeypatch, caches):
    config = TrainConfig(from_cache=caches["bucket"], steps=1)
    first = train(config)

    class Later(ResolvedConfig):
        later: str = option("as it was", "An option of a later release.")

    monkeypatch.setattr("teachercache.train.run.resolving.ResolvedConfig", Later)
    monkeypatch.setattr("teachercache.train.run.journal.ResolvedConfig", Later)
    assert train(config) == first


def test_a_stored_smooth_tail_reads_alike_and_is_repaired_in_its_own_basis():
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "cache-2-checkpoint-2-results-2.zip")
    expected = json.loads(Path("expected.json").read_bytes())["smooth"]
    for _ in range(2):
        assert TeacherCache.open("smooth")[0].probs()[-1].tolist() == pytest.approx(expected["probs"], rel=0.02)
        shutil.rmtree("smooth/parts/00000/hidden_codes")
        assert repair_cache("smooth")
