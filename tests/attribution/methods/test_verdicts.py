import json
import random
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import spacy

import writers
from teachercache import TeacherCacheError, sql
from teachercache.attribution import AttributeConfig, attribute
from teachercache.attribution.features.answers import Answer, Answers, read_answers, read_lineup
from teachercache.attribution.features.tagging import Tagger
from teachercache.attribution.methods.verdict import judge

DATA = Path(__file__).parents[4] / "shared" / "data" / "alpaca_eval"


@pytest.fixture
def trace(candidates):
    def run(rows, teachers=candidates, **options):
        return attribute(writers.save(Path("student.jsonl"), rows), teachers, AttributeConfig(**options))

    return run


def kinds(result):
    return {row.test for row in result.evidence}


def scored(*values):
    return {"overall": np.array([values, values], float)}


def test_a_student_is_ranked_and_not_accused(trace, monkeypatch):
    monkeypatch.setattr("spacy.load", lambda *_, **__: pytest.fail("the default needs no tagger"))
    result = trace(writers.answers("b", "student"))
    assert (result.likeliest, result.shortlist) == ("b", ["b"])
    assert (result.outcome, result.verdict, result.p_value) == ("undecided", None, None)
    assert "Resemblance is no proof" in result.summary
    assert "--control" in result.summary
    assert kinds(result) == {"wording", "habits", "overall"}


def test_the_order_of_rows_and_candidates_changes_nothing(trace, candidates):
    rows = writers.answers("b", "student")
    first = trace(rows)
    random.Random(0).shuffle(rows)
    assert trace(rows, dict(reversed(candidates.items()))).scores == pytest.approx(first.scores, abs=1e-4)


@pytest.mark.parametrize("prompts", ["unknown", "different"])
def test_habits_alone_serve_without_shared_prompts(trace, prompts, capsys):
    rows = writers.answers("c", "student", range(500, 620))
    result = trace([{"output": row["output"]} for row in rows] if prompts == "unknown" else rows)
    assert result.likeliest == "c"
    assert kinds(result) == {"habits", "overall"}
    assert "only habits are compared" in capsys.readouterr().err


def test_a_student_of_two_teachers_has_both_first(trace):
    assert set(list(trace(writers.answers("ac", "student")).scores)[:2]) == {"a", "c"}


def test_twins_share_the_shortlist(trace, candidates):
    result = trace(writers.answers("a", "student"), candidates | {"twin": candidates["a"]})
    assert result.shortlist == ["a", "twin"]
    assert "could as well be twin" in result.summary


@pytest.mark.parametrize("candidates", [2, 12])
def test_one_in_twenty_like_models_is_named_however_many_candidates_there_are(candidates):
    models = [scored(*row) for row in np.random.default_rng(0).normal(size=(20, candidates))]
    names = list("abcdefghijkl"[:candidates])
    findings = [judge(model, names, {}, models[:i] + models[i + 1 :]) for i, model in enumerate(models)]
    assert sorted(each.p_value for each in findings) == pytest.approx(np.arange(1, 21) / 20)
    assert sum(each.verdict is not None for each in findings) == 1


@pytest.mark.parametrize(
    ("controls", "base", "p_value", "verdict"),
    [
        ([scored(1, 0, 0)] * 19, None, 1 / 20, "a"),
        ([scored(1, 0, 0)] * 18, None, 1 / 19, None),
        ([scored(1, 0, 0)] * 18 + [scored(0, 0, 2)], None, 2 / 20, None),  # a tie, and for another candidate
        ([scored(1, 0, 0)] * 18 + [scored(np.nan, 0, 0)], None, 2 / 20, None),
        ([scored(1, 0, 0)] * 19, scored(0, 1, 0), 1 / 20, "a"),
        ([scored(1, 0, 0)] * 19, scored(3, 0, 0), 2 / 20, None),
    ],
)
def test_a_name_needs_a_larger_lead_than_nineteen_controls_and_the_base(controls, base, p_value, verdict):
    finding = judge(scored(2, 0, 0), "abc", {}, controls, base)
    assert finding.p_value == pytest.approx(p_value)
    assert finding.verdict == verdict


def test_a_group_is_named_and_none_of_its_members():
    controls = [scored(0, 0, 1)] * 19
    assert judge(scored(2, 1.9, 0), "abc", {}, controls).outcome == "undecided"
    finding = judge(scored(2, 1.9, 0), "abc", {"a": "Maker", "b": "Maker"}, controls)
    assert (finding.outcome, finding.group, finding.verdict, finding.likeliest) == ("group", "Maker", None, "a")


def test_the_command_names_a_student_that_stands_out_among_its_controls(tc, candidates):
    def answers(habits, seed):
        return writers.save(Path(f"{seed}.jsonl"), writers.answers(habits, seed, range(30)))

    command = ["attribute", "--student", answers("d", "student"), "--base", answers("z", "base")]
    command += ["--teacher", *(f"{name}={candidates[name]}" for name in "cd")]
    controls = [f"--control=x{i}={answers([f'stranger {i}'], i)}" for i in range(19)]
    printed = tc(*command, *controls, "--json").json
    assert (printed["verdict"], printed["likeliest"], printed["p_value"]) == ("d", "d", 0.05)
    assert "The evidence points to d" in Path(printed["report"]).read_text(encoding="utf-8")
    assert sql("SELECT verdict, p_value FROM verdicts").to_pylist() == [{"verdict": "d", "p_value": 0.05}]
    assert tc(*command).out.startswith("If the teacher is among these, it is likeliest d.")


def test_a_base_model_that_leans_the_same_way_is_pointed_out(trace):
    base = writers.save(Path("base.jsonl"), writers.answers("b", "base"))
    assert "base model leans the same way" in trace(writers.answers("b", "student"), base=base).summary


def test_empty_and_refused_answers_are_counted_and_change_nothing(trace):
    rows = writers.answers("a", "student")
    faults = [{"output": blank} for blank in ("", " \n", None)]
    faults += [{"output": "Some of an", "finish_reason": reason} for reason in ("content_filter", "refusal", "abort")]
    faults += [{"output": "I'm sorry, but I can't help with that."}]
    result = trace([{"instruction": "Question 1?"} | row for row in faults] + rows)
    assert (result.answers, result.empty, result.refused) == (120, 3, 4)
    assert result.evidence == trace(rows).evidence


def test_prompts_that_a_teacher_met_with_a_stock_reply_count_for_no_candidate(trace, candidates):
    theirs = writers.answers("a", "a")
    stock = [row | {"output": "That is against the rules of this service."} for row in theirs[:50]]
    rows = writers.answers("a", "student")
    result = trace(rows, candidates | {"a": writers.save(Path("stock.jsonl"), stock + theirs[50:])})
    without = trace(rows, candidates | {"a": writers.save(Path("without.jsonl"), theirs[50:])})
    assert result.scores == pytest.approx(without.scores, abs=0.01)


def test_a_cut_answer_cuts_the_others_to_its_prompt(candidates):
    rows = writers.answers("a", "student")
    rows[5] |= {"output": "Only three words", "finish_reason": "length"}
    lineup = read_lineup(AttributeConfig(), {"s": writers.save(Path("s.jsonl"), rows)}, candidates, {}, {})
    assert [len(each.texts[5].split()) for each in lineup.roles] == [3] * 5
    assert [len(each.texts[6].split()) for each in lineup.roles] == [40] * 5


def test_alpacas_input_is_part_of_the_prompt():
    rows = [{"instruction": "Translate.", "input": f"Word {i}", "output": "Mot"} for i in range(20)]
    assert len(set(read_answers("a", writers.save(Path("a.jsonl"), rows), AttributeConfig()).keys)) == 20


def test_a_text_is_tagged_once_and_all_is_stored(trace, tagger, monkeypatch):
    rows = writers.answers("a", "student")
    trace(rows, tagger=tagger)
    monkeypatch.setattr("spacy.Language.pipe", lambda *_, **__: pytest.fail("tagged again"))
    run = trace(rows[:50], method="templates", tagger=tagger).run
    counts = sql("SELECT count(*) AS n, count(DISTINCT text_hash) AS texts FROM tags").to_pylist()
    assert counts == [{"n": 600, "texts": 600}]
    query = """
    SELECT (SELECT sum(occurrences) FROM template_counts WHERE run = $1 AND role = 'student')::INT,
           (SELECT sum(len(tags) - 3 * len(starts)) FROM texts JOIN tags USING (text_hash)
            WHERE run = $1 AND role = 'student')::INT,
           (SELECT sum(vote) FROM predictions WHERE run = $1), (SELECT likeliest FROM verdicts WHERE run = $1)
    """
    assert list(sql(query, parameters=[run]).to_pylist()[0].values()) == [50 * 5 * 6, 50 * 5 * 6, 50, "a"]


def test_two_taggers_with_spacys_default_name_do_not_share_their_tags(candidates, tagger):
    spacy.blank("en").to_disk("blank")
    answers = [read_answers("a", candidates["a"], AttributeConfig(limit=20))]
    Tagger(str(tagger)).tag(answers, "results")
    with pytest.raises(TeacherCacheError, match="gives no tags"):
        Tagger("blank").tag(answers, "results")


def test_a_name_and_a_users_file_are_not_overwritten(trace):
    trace(writers.answers("a", "student"), name="case", report="page.html")
    with pytest.raises(TeacherCacheError, match="the answers changed"):
        trace(writers.answers("b", "student"), name="case", report="page.html")
    with pytest.raises(TeacherCacheError, match="not a page that teachercache wrote"):
        trace(writers.answers("b", "student"), report="student.jsonl")
    assert sql("SELECT likeliest FROM verdicts").to_pylist() == [{"likeliest": "a"}]


SPANISH = "El perro de mi hermana come en la cocina y luego duerme junto a la puerta, número {}."
TWO = "--teacher a={a} --teacher b={b}"


@pytest.mark.parametrize(
    ("flags", "cause", "fix"),
    [
        ("--student {c} --teacher a={a}", "got 1", "two or more"),
        ("--student {c} --teacher {a} --teacher {b}", "expected NAME=FILE", "before the ="),
        ("--student {c} --teacher a={a} --teacher a={b}", "names 'a' twice", "a name of its own"),
        (TWO, "either the suspect's answers", "--student-model"),
        (f"--student-model x {TWO}", "go together", "--base-model"),
        (f"--student {{c}} {TWO} --group g=a,x", "'x' is no candidate", "Use: a, b"),
        (f"--student {{c}} {TWO} --group g=a --group h=a", "is in g and in h", "Keep it in one"),
        (f"--student {{c}} {TWO} --group g=a,b", "in one --group", "Add a candidate"),
        (f"--student {{c}} {TWO} --control a={{d}}", "both a --teacher and a --control", "one of them"),
        (f"--student {{c}} {TWO} --control x={{d}} --control y={{d}}", "x and y hold the same answers", "once"),
        (f"--student {{c}} {TWO} --control x=elsewhere.json", "shares 0 prompts", "answer the student's prompts"),
        (f"--student few.json {TWO}", "gives 5 answers (1 empty", "at least 20"),
        (f"--student other.json {TWO}", "no column 'output'", "--output-column"),
        (f"--student long.json {TWO}", "long.json, row 1: the answer has over", "--max-words"),
        (f"--student copy.json {TWO}", "hold the same answers", "each model's own"),
        (f"--student spanish.json {TWO} --tagger {{tagger}}", "mostly not English", "--method ngrams"),
        (f"--student {{c}} {TWO} --tagger en_core_web_none", "not installed", "-m spacy download en_core_web_none"),
        (f"--student {{c}} {TWO} --method perplexity --teacher-model a=y", "the candidates' weights", "each one's"),
        (f"--student {{c}} {TWO} --method perplexity --teacher-model x=y", "'x' is no candidate", "Use: a, b"),
        (f"--student {{c}} {TWO} --teacher-model a=y", "only for --mark and --method", "Leave it out"),
        (f"--student spanish.json {TWO} --method cosine", "share 0 prompts", "instruction column"),
    ],
)
def test_bad_answers_get_their_cause_and_fix(tc, candidates, tagger, flags, cause, fix):
    files = {
        "few.json": lambda: [*writers.answers("c", 0, range(5)), {"output": ""}],
        "other.json": lambda: [{"answer": "Yes."}],
        "long.json": lambda: [{"output": "a " * 100_001 + "a"}],
        "copy.json": lambda: writers.answers("a", "a")[::-1],
        "elsewhere.json": lambda: writers.answers("z", 0, range(500, 520)),
        "spanish.json": lambda: [{"output": SPANISH.format(i)} for i in range(30)],
    }
    for name, rows in files.items():
        if name in flags:
            Path(name).write_text(json.dumps(rows()))
    code, out, err = tc("attribute", *(word.format(tagger=tagger, **candidates) for word in flags.split()))
    assert (code, out) == (1, "")
    assert cause in err
    assert fix in err
    assert not Path("results").exists()


@pytest.mark.skipif(not find_spec("en_core_web_sm"), reason="needs the tagger: run `make tagger`")
def test_templates_are_fine_tags_within_a_sentence():
    text = "The old dog sleeps. She has a cat\n\nThey are very big " + "!" * 100_000
    answers = Answers("one", [Answer(0, 0, None, text)])
    [tagged] = Tagger("en_core_web_sm").tag([answers], "results")[answers]
    assert tagged.templates()[:4] == ["DT JJ NN VBZ", "JJ NN VBZ .", "PRP VBZ DT NN", "PRP VBP RB JJ"]


@pytest.mark.skipif(not DATA.is_dir(), reason="needs AlpacaEval's answers in ../shared/data")
def test_alpaca_is_nearest_to_davinci():
    teachers = {path.name.removesuffix(".json.gz"): path for path in sorted((DATA / "teachers").iterdir())}
    result = attribute(DATA / "students" / "alpaca-7b.json.gz", teachers)
    assert (result.likeliest, result.verdict) == ("text_davinci_003", None)
