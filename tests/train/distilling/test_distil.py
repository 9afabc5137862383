import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import chats
import tiny
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.model.finding import ModelSource
from teachercache.model.text_settings import layout_of
from teachercache.text.forms import FormReader
from teachercache.train import DistilConfig, distil
from teachercache.train.distilling import planning, rounds, showcase, stages
from teachercache.train.distilling.inputs import DistilInputs
from teachercache.train.distilling.planning import Speeds, divide
from teachercache.train.run.trainer import Trainer


@pytest.fixture(autouse=True)
def fixed_speeds(monkeypatch):
    """A job has time for about 3,000 tokens, however fast this machine is."""
    monkeypatch.setattr(planning, "divide", lambda _, __, *rest: divide(36, Speeds(0.002, 0.006, 0), *rest))
    monkeypatch.setattr(planning, "RECIPE", planning.RECIPE | {"lr": 3e-4, "warmup_steps": 0})
    monkeypatch.setattr(planning, "STEP_TOKENS", 256)
    monkeypatch.setattr(planning, "FEWEST_STEPS", 4)
    monkeypatch.setattr(stages, "fit_schedule", lambda *_: None)
    monkeypatch.setattr(showcase, "NEW_TOKENS", 2)
    monkeypatch.setattr(showcase, "TIMED_TOKENS", 1)


def texts(cache):
    cache = TeacherCache.open(cache)
    return [
        cache.tokenizer.decode(row.arrays["input_ids"]) for i in range(len(cache)) for row in cache.read(i, i + 1, ())
    ]


def test_a_job_reads_twice_loads_once_and_reports_on_rows_of_its_own(tc, monkeypatch):
    teacher = tiny.save(Path("clients/north/teacher").absolute(), n_layer=3)
    (teacher / "README.md").write_text("---\nlicense: mit\n---\n")
    corpus = tiny.write_lines(Path("clients/north/a.txt"), tiny.LINES[:300] * 2)
    calls = Counter()
    rows = FormReader.rows
    load = AutoModelForCausalLM.from_pretrained
    with monkeypatch.context() as patch:
        patch.setattr(FormReader, "rows", lambda *given: calls.update(["corpus"]) or rows(*given))
        patch.setattr(
            AutoModelForCausalLM, "from_pretrained", lambda x, **given: calls.update([Path(x).name]) or load(x, **given)
        )
        result = tc("distill", teacher, corpus, "--out", "student", "--size", 0.8, "--minutes", 1, "--json").json
    assert calls == {"corpus": 2, "teacher": 1, ".cut.partial": 1, ".model.partial": 1, "model": 1}
    assert tiny.load("student").num_parameters() == result["student"]["parameters"]
    assert result["student"]["parameters"] <= 0.8 * result["teacher"]["parameters"]
    assert result["teacher"]["kl"] == pytest.approx(0, abs=1e-3)
    assert result["student"]["kl_low"] < result["student"]["kl"] < result["start"]["kl"]

    test, training, validation = map(texts, sorted(Path(result["held_out"]).parent.iterdir()))
    assert len({*test, *validation}) == len(test) + len(validation)
    assert {*test, *validation}.isdisjoint(training)
    for role, model in {"student": "student", "start": f"results/runs/{result['run']}/cut"}.items():
        scored = evaluate(model, EvalConfig(from_cache=result["held_out"])).agreement
        assert (scored["kl"], scored["tokens"]) == pytest.approx((result[role]["kl"], result[role]["tokens"]), rel=1e-4)
    stored = sql("SELECT kl FROM agreements WHERE run = ? ORDER BY step", parameters=[result["run"]])
    assert stored["kl"].to_pylist() == [result["start"]["kl"], result["student"]["kl"]]

    card = ModelCard.load("student/README.md")
    assert card.data.license == "mit"
    assert "tc distil teacher a.txt --out student --size 0.8 --minutes 1.0" in card.text
    assert f"{result['start']['kl']:.3f} ({result['start']['kl_low']:.3f} to" in card.text
    shared = tiny.contents(Path("student")) | tiny.contents(Path("results/caches"))
    assert [name for name, content in shared.items() if b"north" in content] == []


def test_a_second_student_reuses_the_cache_and_never_replaces_the_first(teacher, corpus):
    first = distil(teacher, corpus, "student", DistilConfig(size=0.9))
    before = tiny.contents(Path("results/caches"))
    with pytest.raises(TeacherCacheError, match="holds the student of other inputs"):
        distil(teacher, corpus, "student", DistilConfig(size=0.8))
    second = distil(teacher, corpus, "second", DistilConfig(size=0.8))
    assert second.held_out == first.held_out
    assert tiny.contents(Path("results/caches")) == before


def test_a_teacher_whose_weights_are_replaced_gets_a_job_of_its_own(corpus):
    first = distil(tiny.save("teacher"), corpus, "first", DistilConfig(size=0.9))
    second = distil(tiny.save("teacher", seed=1), corpus, "second", DistilConfig(size=0.9))
    assert second.run != first.run
    assert second.teacher.perplexity != first.teacher.perplexity


def test_a_stopped_job_goes_on_with_its_plan(teacher, corpus, monkeypatch):
    config = DistilConfig(size=0.9)
    distil(teacher, corpus, "unbroken", config, "other")
    step = Trainer.step

    def stopping(trainer, number, *rest):
        if number == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, number, *rest)

    monkeypatch.setattr(Trainer, "step", stopping)
    with pytest.raises(KeyboardInterrupt):
        distil(teacher, corpus, "student", config)
    monkeypatch.setattr(planning, "divide", lambda *_: pytest.fail("planned again"))
    distil(teacher, corpus, "student", config)
    assert Path("student/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()


def test_a_student_that_is_no_better_than_its_start_is_a_failure(tc, teacher, corpus, monkeypatch):
    monkeypatch.setattr(planning, "RECIPE", planning.RECIPE | {"lr": 1})
    said = tc("distil", teacher, corpus, "--out", "student", "--size", 0.9, "--json")
    result = json.loads(said.out)
    assert said.code == 1
    assert "Error: The student is no better than its untrained start" in said.err
    assert result["student"]["kl"] == pytest.approx(result["start"]["kl"])
    assert ModelCard.load("student/README.md").text.lstrip().startswith("# A failed distillation")
    assert tc("distil", teacher, corpus, "--out", "student", "--size", 0.9).code == 1


def test_a_student_that_loops_where_its_teacher_does_not_is_a_failure(teacher, corpus, monkeypatch, capsys):
    answers = iter([list(range(40)), [7, 8, 9] * 13, [1, 2, 3, 4, 5, 6] + [7, 8, 9] * 11])

    def answering(_, prompts, tokens, stops):
        return [next(answers) if stops else [1]] * len(prompts)

    monkeypatch.setattr(showcase, "_continue", answering)
    result = distil(teacher, corpus, "student", DistilConfig(size=0.9))
    said = capsys.readouterr().err
    assert said.index("the job will fail") < said.index("[3/4]")
    assert "The student loops in" in result.failure
    assert "--size 0.95" in result.failure
    assert result.failure in ModelCard.load("student/README.md").text


def test_a_student_that_stays_far_from_its_teacher_is_a_failure(capsys):
    sharp = tiny.save("sharp", initializer_range=1.0)
    config = DistilConfig(student=str(tiny.save("other", seed=1)))
    result = distil(sharp, tiny.write_lines(Path("text.txt"), tiny.LINES), "student", config)
    said = capsys.readouterr().err
    assert said.index("the job will fail") < said.index("[3/4]")
    assert result.student.kl > 2
    assert "too far from its teacher" in result.failure
    assert result.failure in ModelCard.load("student/README.md").text


def test_samples_end_with_their_line_only_where_every_row_is_one(teacher, corpus):
    Path("pages.jsonl").write_text("".join(json.dumps({"text": f"page {i}\nand more"}) + "\n" for i in range(9)))
    for text, stops_at_a_break in [(corpus, True), ("pages.jsonl", False)]:
        cache = build_cache([text], Path(text).stem, CacheConfig(teacher=str(teacher)))
        layout = layout_of(ModelSource(str(teacher)), CacheConfig())
        [line_break] = layout.tokenizer.encode("\n", add_special_tokens=False)
        assert (line_break in showcase.sample_questions(cache, layout).stops) == stops_at_a_break


def test_conversations_train_a_given_student_within_its_own_context_and_no_target_is_lost():
    teacher = chats.teacher("teacher")
    student = chats.teacher("small", seed=1, max_position_embeddings=64)
    path = chats.write([{"messages": chats.turns(f"Question {i}?", "pear " * 20)} for i in range(20)])
    result = distil(teacher, path, "student", DistilConfig(student=student))
    assert AutoTokenizer.from_pretrained("student").chat_template == chats.PLAIN
    for cache in map(TeacherCache.open, result.held_out.parent.iterdir()):
        assert cache.info()["rows"]["targets"] == 101 * len({record.source_row for record in cache})


def test_each_of_a_few_books_is_trained_on_and_none_is_held_out_whole(teacher):
    Path("books").mkdir()
    for number in range(4):
        tiny.write_lines(Path(f"books/{number}.txt"), [f"{line} {number}" for line in tiny.LINES[:200]])
    result = distil(teacher, "books", "student", DistilConfig(size=0.9, whole_files=True, max_length=32))
    for cache in map(TeacherCache.open, result.held_out.parent.iterdir()):
        assert {row.source_row for i in range(len(cache)) for row in cache.read(i, i + 1, ())} == {0, 1, 2, 3}


def test_the_clock_decides_the_steps(teacher, corpus, monkeypatch):
    monkeypatch.setattr(stages, "fit_schedule", planning.fit_schedule)
    monkeypatch.setattr(planning, "seconds_a_token", lambda *_: 10.0)
    distil(teacher, corpus, "student", DistilConfig(size=0.9, minutes=500))
    [tokens] = sql("SELECT tokens FROM runs")["tokens"].to_pylist()
    assert 2000 < tokens < 3000  # of the 3,000 that fit, validation takes some


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_time_to_spare_does_not_turn_a_few_rows_into_a_few_large_steps(device):
    enough, ample = (planning.schedule(n, 5000, 200, torch.device(device)) for n in (planning.MOST_EPOCHS * 5000, 1e9))
    assert ample == enough
    assert ample["steps"] >= 40


def test_the_steps_leave_time_for_a_rounds_longest_answer(teacher, corpus, monkeypatch):
    monkeypatch.setattr(stages, "fit_schedule", planning.fit_schedule)
    monkeypatch.setattr(planning, "seconds_a_token", lambda *_: 10.0)
    monkeypatch.setattr(rounds, "ANSWER_TOKENS", 6)
    steps = []
    for cost in (0, 800):
        monkeypatch.setattr(rounds, "STEP_COST", cost)
        distil(teacher, corpus, f"student-{cost}", DistilConfig(size=0.9, minutes=500, rounds=1), f"results-{cost}")
        steps += sql("SELECT step FROM runs", f"results-{cost}")["step"].to_pylist()
    assert steps[1] < 0.7 * steps[0]


@pytest.mark.parametrize("cuts", [1, *(cuts for cuts, _ in planning.QUANTISING_COSTS.values())])
def test_a_plan_with_large_fixed_costs_fits_its_time_and_caches_what_the_cut_reads(cuts):
    speeds = Speeds(0.01, 0.033, 1400)
    least = divide(0, speeds, 10**6, 0, cuts).seconds
    for seconds in (1.2 * least, 2 * least, 7200):
        budget = divide(seconds, speeds, 10**6, 0, cuts)
        assert budget.seconds <= 1.1 * seconds
        assert budget.cached_tokens >= budget.cut_tokens


def test_rounding_reads_other_rows_than_the_first_that_are_cached(teacher):
    corpus = tiny.write_lines(Path("text.txt"), sorted(set(tiny.LINES))[:300])
    inputs = DistilInputs(ModelSource(str(teacher)), None, None, [str(corpus)], DistilConfig(gguf="Q4_0"), "results")
    *_, [cached] = inputs.make_caches([(0, 100)])
    rows = inputs.last_rows(500)
    assert sum(row.length for row in rows[:-1]) < 500 <= sum(row.length for row in rows)
    trained = {tuple(row.arrays["input_ids"]) for row in cached.read(0, len(cached))}
    assert trained.isdisjoint(tuple(row.arrays["input_ids"]) for row in rows)


def test_too_few_minutes_are_refused_with_the_minutes_that_would_do(teacher, corpus, monkeypatch):
    monkeypatch.setattr(planning, "divide", lambda seconds, _, *rest: divide(seconds, Speeds(0.1, 0.3, 0), *rest))
    with pytest.raises(TeacherCacheError, match=r"no time to train .* needs --minutes \d+") as refusal:
        distil(teacher, corpus, "student", DistilConfig(size=0.9, minutes=1))
    assert tiny.contents(Path()) == {}
    minutes = int(str(refusal.value).split("--minutes ")[2].split()[0])
    assert distil(teacher, corpus, "student", DistilConfig(size=0.9, minutes=minutes)).model.exists()


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("new", {"size": 0.01}, "The smallest is --size"),
        ("new", {"size": 0.5, "student": "x", "retokenize": True}, "not cut"),
        ("out", {"size": 0.9}, "did not write"),
        (".", {"size": 0.9}, "lies in --out"),
        ("results", {"size": 0.9}, "lies in --out"),
    ],
)
def test_bad_input_is_refused_before_any_work(teacher, corpus, out, options, cause):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(TeacherCacheError, match=cause):
        distil(teacher, corpus, out, DistilConfig(**options))
    assert tiny.contents(Path()) == {"out/notes.txt": b"mine"}


@given(st.integers(300, 10**5), st.integers(10**3, 10**9), st.floats(0, 1), st.booleans())
def test_a_budget_fills_the_time_and_caches_only_what_it_trains_on(seconds, available, cached, cuts):
    budget = divide(seconds, Speeds(0.0005, 0.001, 20), available, cached * available, cuts)
    assert budget.cached_tokens <= min(available, budget.trained_tokens + 1)
    if budget.trained_tokens < planning.MOST_EPOCHS * available:
        assert budget.seconds == pytest.approx(seconds, rel=0.01)
    assert budget.seconds < 1.01 * seconds


def test_a_given_student_is_cut_to_a_share_of_its_own_size(teacher, corpus):
    whole = tiny.load(tiny.save("other", seed=1, n_layer=4))
    result = distil(teacher, corpus, "student", DistilConfig(student="other", size=0.8))
    assert 0.7 < result.student.parameters / whole.num_parameters() <= 0.8


@pytest.mark.parametrize("given", [False, True])
def test_only_a_cut_of_the_teacher_keeps_its_embeddings(teacher, corpus, given):
    start = tiny.save("start", seed=1) if given else None
    result = distil(teacher, corpus, "student", DistilConfig(size=0.9, student=start))
    before, after = (tiny.load(model).get_input_embeddings().weight for model in (start or teacher, result.model))
    assert torch.equal(before, after) != given
    assert result.student.kl < result.start.kl


def test_rounds_train_on_the_students_own_answers_with_one_optimiser_and_resume(monkeypatch):
    monkeypatch.setattr(rounds, "ANSWER_TOKENS", 6)
    rows = (json.dumps({"messages": chats.turns(line, line[::-1])}) for line in tiny.LINES[:40])
    corpus = tiny.write_lines(Path("chats.jsonl"), rows)
    teacher = chats.teacher("teacher")
    config = DistilConfig(student=str(chats.teacher("other", seed=1)), rounds=2, name="run")
    seen = []
    step = Trainer.step

    def noting(trainer, number, batches, rate):
        seen.append((id(trainer.optimizer), len(batches)))
        if len(batches) == 2 and not Path("stopped").exists():
            Path("stopped").touch()
            os.kill(os.getpid(), signal.SIGINT)
        return step(trainer, number, batches, rate)

    monkeypatch.setattr(Trainer, "step", noting)
    with pytest.raises(KeyboardInterrupt):
        distil(teacher, corpus, "student", config)
    assert len({optimiser for optimiser, _ in seen}) == 1
    assert [sources for _, sources in seen[-2:]] == [1, 2]
    first = Path("results/runs/run/rounds/round-1.jsonl").read_bytes()
    distil(teacher, corpus, "student", config)
    assert Path("results/runs/run/rounds/round-1.jsonl").read_bytes() == first
    record = TeacherCache.open("results/runs/run/rounds/round-2")[0]
    expected = tiny.alone(tiny.load(teacher), record.input_ids[:-1])[0][record.target_mask]
    assert tiny.distance(record.top_logprobs[record.target_mask], expected.topk(32).values) < 1e-2
    assert record.target_mask.sum() <= 6
