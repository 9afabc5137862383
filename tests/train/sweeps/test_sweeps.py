import json
import re
from pathlib import Path

import pytest

import tiny
from teachercache import TeacherCacheError, sql
from teachercache.train import sweep
from teachercache.train.sweeps import estimates
from teachercache.train.sweeps.cells import read_cells

EXAMPLES = Path(__file__).parents[3] / "examples"
GRID = '[[grid]]\nkd = ["none", "logits"]\nsentences = [20, 40]\n'


@pytest.fixture
def write(corpus, teacher):
    def sweep_file(rest=GRID, top=""):
        Path("study").mkdir(exist_ok=True)
        start = f'corpus = "{corpus}"\nteacher = "{teacher}"\n{top}\n[train]\nsteps = 2\n'
        Path("study/s.toml").write_text(f'{start}[eval]\npairs = "package:demo-pairs.tsv"\nlimit = 2\n{rest}')
        return Path("study/s.toml")

    return sweep_file


def test_a_sweep_builds_once_scores_all_and_then_does_only_what_is_missing(tc, write, teacher):
    done = tc("sweep", write(), "--json").json
    names = [f"s,kd={kd},sentences={size}" for kd in ("none", "logits") for size in (20, 40)]
    assert done == [{"name": name, "error": None} for name in [*names, str(teacher)]]
    assert sorted(sql("SELECT DISTINCT run FROM scores")["run"].to_pylist()) == sorted(row["name"] for row in done)
    assert len(list(Path("results/caches").iterdir())) == 1

    finished = sql("SELECT run, updated FROM runs ORDER BY run").to_pylist()
    code, out, err = tc("sweep", write(GRID.replace("40]", "40, 60]")))
    [accuracy] = sql("SELECT 100 * avg(correct::INT) AS a FROM pair_scores WHERE run = ?", parameters=names[:1])["a"]
    assert code == 0
    assert out.splitlines()[2].split() == [names[0], f"{accuracy.as_py():.1f}", "done"]
    assert "Next: tc report --out report --runs 's,*'" in err
    assert sql("SELECT run, updated FROM runs WHERE sentences < 60 ORDER BY run").to_pylist() == finished
    assert sql("FROM runs WHERE sentences = 60").num_rows == 2


def test_a_cache_keeps_attention_maps_only_if_a_cell_uses_them(write):
    def caches(modes):
        cells = read_cells(write(f"[[grid]]\nkd = {modes}"), Path("results"))
        return [(cell.cache.attention, cell.train.from_cache) for cell in cells]

    [plain] = caches(["logits"])
    [full] = caches(["attention"])
    assert (plain[0], full[0]) == (False, True)
    assert caches(["logits", "attention"]) == [full, full]
    Path(full[1]).mkdir(parents=True)
    assert caches(["logits"]) == [full]
    Path(plain[1]).mkdir()
    assert caches(["logits", "attention"]) == [plain, full]


def test_every_model_of_a_sweep_leaves_out_the_same_held_out_texts(write):
    held_out = tiny.write_lines(Path("held-out.txt"), tiny.LINES[50:70]).absolute()
    sweep(write(f'perplexity = "{held_out}"\n[[grid]]\nsentences = 20'))
    tokens = sum(len(tiny.tokenizer().encode(line)) for line in tiny.LINES[57:70])
    rows = sql("SELECT texts_in_training, tokens FROM perplexities").to_pylist()
    assert rows == [{"texts_in_training": 7, "tokens": tokens}] * 2


def test_a_failed_cell_does_not_stop_the_rest(tc, write):
    code, out, err = tc("sweep", write("[[grid]]\nsentences = [999, 20]"), "--json")
    assert code == 1
    assert "1 cell failed" in err
    assert [bool(row["error"]) for row in json.loads(out)] == [True, False, False]
    assert "1 to 60 to give" in out


def test_a_cell_that_cannot_start_fails_before_its_cache_is_built(write):
    rest = '[[grid]]\npatience = 2\n[[grid]]\nstudent = "./no/such/student"'
    clash, lost, teacher = (outcome.error for outcome in sweep(write(rest)))
    assert "need held-out text" in clash
    assert "no/such/student" in lost
    assert teacher is None
    assert not Path("results/caches").exists()


@pytest.mark.parametrize(("key", "message"), [("alignment = true", "minimal pairs"), ("limit = 2", "Nothing to score")])
def test_a_cell_that_cannot_be_scored_fails_before_it_trains(write, key, message):
    file = write("")
    file.write_text(file.read_text().split("pairs =")[0] + key)
    assert message in sweep(file)[0].error
    assert not Path("results/caches").exists()


def test_a_file_as_windows_saves_it_gives_the_same_cells_or_names_the_cause(write):
    file = write()
    results = Path("results")
    text = file.read_text()
    cells = read_cells(file, results)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert read_cells(file, results) == cells
    file.write_text(text, "utf-16")
    with pytest.raises(TeacherCacheError, match="not UTF-8, as TOML must be"):
        read_cells(file, results)


@pytest.mark.parametrize("split", ["shards", pytest.param("devices", marks=pytest.mark.slow)])
def test_cells_split_without_gap_or_overlap(write, small_parts, split, capsys):
    file = write()
    done = (
        sweep(file, devices=["cpu", "cpu"])
        if split == "devices"
        else sweep(file, shard="1/2") + sweep(file, shard="0/2")
    )
    assert len({outcome.name for outcome in done}) == len(done) == 5
    assert not any(outcome.error for outcome in done)
    assert sql("SELECT count(DISTINCT run) AS n FROM scores")["n"].to_pylist() == [5]
    taken = re.findall(r"^cpu #[12]: \[(\d)/5\]", capsys.readouterr().err, re.MULTILINE)
    assert sorted(taken) == (list("12345") if split == "devices" else [])  # either worker may take any job


def test_a_teacher_is_one_job_however_many_ways_it_is_scored(write, teacher):
    done = sweep(write('[[grid]]\neval.convention = ["minicons", "paper"]'))
    assert [outcome.name for outcome in done[2:]] == [str(teacher)]
    scored = sql("SELECT DISTINCT convention FROM scores WHERE run = ?", parameters=[str(teacher)])
    assert sorted(scored["convention"].to_pylist()) == ["minicons", "paper"]


def test_a_dry_run_lists_the_cells_and_writes_nothing(tc, write, monkeypatch):
    monkeypatch.setattr(estimates, "TRIAL_SECONDS", 0)
    cache, short, long = tc("sweep", write("[[grid]]\nsteps = [1000, 3000]"), "--dry-run", "--json").json
    assert not Path("results").exists()
    assert cache["bytes"] > 100_000
    assert short["name"] == "s,steps=1000"
    assert long["seconds"] == pytest.approx(3 * short["seconds"], rel=0.01)
    assert short["bytes"] == sum(parameter.nbytes for parameter in tiny.model().parameters())


def test_a_cell_overrides_any_option_and_paths_count_from_the_file(write):
    rest = '[[grid]]\nseed = [0, 1]\ncache.top_k = [4, 8]\n[[grid]]\nseed = 0\ncache.top-k = 4\nkd = "logits"\n'
    rest += '[[override]]\nwhen = { seed = 1, cache.top_k = [8] }\nlr = 0.5\ncorpus = "other.txt"\neval.limit = 1\n'
    *plain, last = read_cells(write(rest), Path("results"))
    assert [cell.name for cell in plain] == [
        "s,seed=0,cache.top_k=4",
        "s,seed=0,cache.top_k=8",
        "s,seed=1,cache.top_k=4",
    ]
    assert (last.train.lr, last.eval.limit, last.corpus) == (0.5, 1, [str(Path("study/other.txt").absolute())])
    assert {cell.train.lr for cell in plain} == {2e-4}
    assert len({cell.train.from_cache for cell in plain}) == 2


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("[[grid]]\nsentense = [1]", "no key 'sentense'. Did you mean train.sentences"),
        ("[[grid]]\nmax_length = [8]", "Did you mean cache.max_length"),
        ("[[gird]]\nseed = [1]", "no key 'gird'. Did you mean grid"),
        ("[cache]\ntopk = 1", "Did you mean cache.top_k"),
        ('[[grid]]\nkd = ["none", "logit"]', "--kd 'logit'"),
        ("[[grid]]\nseed = []", "empty list"),
        ("[[override]]\nwhen = { seed = 7 }\nlr = 1", "matches no cell"),
        ('[cache]\nattention = false\n[[grid]]\nkd = ["none", "both"]', "its cache keeps none"),
        ('[[grid]]\nvalidation = ["gone.txt"]', "gone.txt: no such file"),
        ('[[grid]]\neval.blimp = "$NOT_SET_ANYWHERE/blimp"', "NOT_SET_ANYWHERE is not set"),
        ("[[grid]\n", "is not TOML"),
        ("# a corpus\n" * 100_000, "over 1,048,576 bytes"),
        (
            "[[grid]]\n" + "".join(f"{key} = {list(range(1, 999))}\n" for key in ("seed", "lr", "steps")),
            "within 10,000",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_refused_before_any_work(write, rest, message):
    with pytest.raises(TeacherCacheError, match=message):
        sweep(write(rest))
    assert not Path("results").exists()


def test_the_smoke_study_runs_and_its_report_draws_five_figures(tc, teacher):
    text = (EXAMPLES / "smoke.toml").read_text().replace("openai-community/gpt2", str(teacher))
    Path("smoke.toml").write_text(text.replace("steps = 100", "steps = 1").replace("sampled_softmax", "#"))
    assert [outcome.error for outcome in sweep("smoke.toml")] == [None] * 10
    assert tc("report", "--out", "report") == (0, "report/index.html\n", "")
    drawn = {path.stem for path in Path("report").glob("*.png")}
    assert drawn == {"figure-2", "figure-3", "figure-s1", "figure-s2", "learning-curves"}


def test_the_shipped_files_hold_their_studies(monkeypatch):
    monkeypatch.setenv("DATA", "data")
    cells = {path.stem: read_cells(path, Path("results")) for path in EXAMPLES.glob("*.toml")}
    assert {name: len(found) for name, found in cells.items()} == {
        "smoke": 9,
        "tuning": 24,
        "two-cores": 18,
        "paper": 75,
    }
    assert {(cell.train.sentences == 5_000_000, cell.train.steps) for cell in cells["paper"]} == {
        (False, 156_250),
        (True, 312_500),
    }
    assert len({cell.train.from_cache for cell in cells["paper"]}) == 1
    assert len({cell.train.from_cache for cell in cells["tuning"] + cells["two-cores"]}) == 1
    assert {(cell.cache.max_length, cell.cache.long_rows) for cell in cells["paper"] + cells["tuning"]} == {
        (128, "cut")
    }
    assert Path(cells["smoke"][0].corpus[0]).is_file()
