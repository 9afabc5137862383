"""An option that is added later changes no identity of stored work, whatever its default becomes."""

import json
import shutil
from pathlib import Path

import pytest

import tiny
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, options, repair_cache, sql
from teachercache.attribution import AttributeConfig, GenerateConfig, StudyConfig, generate
from teachercache.options import Role, option
from teachercache.train import TrainConfig, train
from teachercache.train.sweeps.cells import read_cells
from teachercache.train.train_options import ResolvedConfig

RELEASED = Path(__file__).parent / "fixtures" / "cache-1-checkpoint-1-results-1.zip"
LATER = {
    "undeclared": lambda: option("old", "Its author forgot `absent`."),
    "the same default": lambda: option("old", "As released.", absent="old"),
    "a new default": lambda: option("new", "No longer as released.", absent="old"),
}


@pytest.fixture(params=LATER)
def add_option(request, monkeypatch):
    """Adds `--later` to each config, as a future release would."""

    def add():
        for config, users in [
            (
                CacheConfig,
                ["cache.build", "cache.stored", "cache.repair", "train.run.cache_checks", "train.sweeps.cells"],
            ),
            (ResolvedConfig, ["train.run.resolving", "train.run.journal"]),
            (TrainConfig, []),
            (GenerateConfig, []),
        ]:
            body = {"later": LATER[request.param](), "__annotations__": {"later": str}, "__module__": __name__}
            later[config] = type(config.__name__, (config,), body)
            for user in users:
                monkeypatch.setattr(f"teachercache.{user}.{config.__name__}", later[config])
        return later

    later = {}
    return add


@pytest.fixture
def released():
    shutil.unpack_archive(RELEASED)
    return json.loads(Path("expected.json").read_bytes())


def test_a_released_cache_opens_resumes_and_repairs(released, add_option):
    config, manifest = add_option()[CacheConfig], Path("cache/manifest.json").read_bytes()
    before = tiny.contents(Path("cache"))
    build_cache("corpus.txt", "cache", config(**released["build"]))
    assert tiny.contents(Path("cache")) == before
    shutil.rmtree("cache/parts/00000/tail")
    assert repair_cache("cache") and Path("cache/manifest.json").read_bytes() == manifest
    with pytest.raises(TeacherCacheError, match="--later was 'old' and is now 'other'"):
        build_cache("corpus.txt", "cache", config(later="other", **released["build"]))

    identity = TeacherCache.open("cache").manifest.identity
    Path("cache/manifest.json").unlink()
    assert build_cache("corpus.txt", "cache", config(**released["build"])).manifest.identity == identity


def test_a_released_run_resumes_under_its_name(released, add_option, capsys):
    config, names = add_option()[TrainConfig], sql("SELECT run FROM runs ORDER BY run")["run"].to_pylist()
    train(config(**released["train"]))
    assert "after step 3" in capsys.readouterr().err
    train(config(name="finished", **released["train"]))
    assert sql("SELECT run FROM runs ORDER BY run")["run"].to_pylist() == names
    with pytest.raises(TeacherCacheError, match="--later was 'old' and is now 'other'"):
        train(config(name="finished", later="other", **released["train"]))
    assert train(config(later="other", **released["train"])).run not in names


def test_released_answers_keep_their_name(released, add_option):
    [name] = set(released["views"]["generations"]["run"])
    config = add_option()[GenerateConfig]
    assert generate("finished", "prompts.txt", "out.jsonl", config(max_new_tokens=4)).run == name
    assert generate("finished", "prompts.txt", "new.jsonl", config(max_new_tokens=4, later="other")).run != name


def test_a_released_sweep_keeps_its_cache_and_its_cells(add_option):
    Path("s.toml").write_text('corpus = "/data/corpus.txt"\n[[grid]]\nseed = [0, 1]\n')
    Path("results/caches/gpt2-dd6ca055").mkdir(parents=True)  # the name that 828717a gives it
    add_option()
    cells = read_cells(Path("s.toml"), Path("results"))
    assert {cell.name: cell.train.from_cache for cell in cells} == dict.fromkeys(
        ["s,seed=0", "s,seed=1"], "results/caches/gpt2-dd6ca055"
    )


@pytest.mark.parametrize("config", [CacheConfig, ResolvedConfig, GenerateConfig, AttributeConfig, StudyConfig])
def test_each_later_option_of_an_identity_says_what_its_absence_means(config):
    later = config.model_fields.keys() - config.names(Role.NOT_IDENTITY) - set(options._FIRST_RELEASE.split())
    assert [name for name in later if "absent" not in config._declared()[name]] == []
