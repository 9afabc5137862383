import html
import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import spacy

import writers
from teachercache import TeacherCacheError, sql
from teachercache.attribution import AttributeConfig, attribute
from teachercache.attribution.features.answers import Answer, Answers, read_answers
from teachercache.attribution.features.tagging import Tagger

DATA = Path(__file__).parents[4] / "shared" / "data" / "alpaca_eval"
needs_tagger = pytest.mark.skipif(not find_spec("en_core_web_sm"), reason="needs the tagger: run `make tagger`")


@pytest.fixture
def judge(candidates, tagger):
    def run(rows, teachers=candidates, **options):
        student = writers.save(Path("student.jsonl"), rows)
        return attribute(student, teachers, AttributeConfig(tagger=tagger, **options))

    return run


def kinds(result):
    return {row.test for row in result.evidence}


def test_a_student_is_traced_whatever_the_order_of_rows_and_candidates(judge, candidates):
    result = judge(rows := writers.answers("b", "student"))
    assert (result.outcome, result.verdict, result.shortlist) == ("named", "b", ["b"])
    assert kinds(result) == {"wording", "habits", "overall"}
    assert all(row.low <= row.lead <= row.high for row in result.evidence)
    assert result.likeliest == "b" and result.probabilities["b"] > 0.9 and result.chance < 0.01
    assert sum(result.probabilities.values()) == pytest.approx(1)
    random.Random(0).shuffle(rows)
    other = judge(rows, dict(reversed(candidates.items())))
    ours, theirs = ({(row.test, row.candidate): row.low for row in each.evidence} for each in (result, other))
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("prompts", ["unknown", "different"])
def test_style_alone_serves_without_shared_prompts(judge, prompts, capsys):
    rows = writers.answers("c", "student", range(500, 620))
    result = judge([{"output": row["output"]} for row in rows] if prompts == "unknown" else rows)
    assert result.verdict == "c" and kinds(result) == {"habits", "overall"}
    assert "only style is compared" in capsys.readouterr().err


def test_the_reports_examples_are_of_templates_that_rivals_use_less(judge):
    page = html.unescape(judge(writers.answers("b", "student")).report.read_text(encoding="utf-8"))
    rates = [list(map(float, found)) for found in re.findall(r"([\d.]+) in 10,000\D+([\d.]+)\D+([\d.]+)", page)]
    assert len(rates) == 4 and all(min(ours, theirs) > others for ours, theirs, others in rates)


def test_a_stranger_is_none_of_these(judge):
    result = judge(writers.answers("z", "student"))
    assert (result.outcome, result.verdict, result.shortlist) == ("none", None, [])
    assert result.likeliest in result.summary and result.chance > 0.1


def test_a_control_keeps_a_look_alike_from_being_named(judge, candidates):
    """The student's teacher is missing, and b and the control are its other students."""
    rows, control = writers.answers("b", "student"), writers.save(Path("x.jsonl"), writers.answers("b", "control"))
    assert judge(rows).verdict == "b"
    result = judge(rows, control=[f"x={control}"])
    assert (result.verdict, result.likeliest, set(result.probabilities)) == (None, "b", set(candidates))
    assert result.chance > 0.1


def test_a_student_of_two_teachers_has_both_first(judge):
    result = judge(writers.answers("ac", "student"))
    assert (result.outcome, result.verdict, set(result.shortlist[:2])) == ("undecided", None, {"a", "c"})


@pytest.mark.parametrize("seed", ["a", "twin"])  # the same file, and the same habits
def test_twins_are_too_alike_to_tell_apart(judge, candidates, seed):
    twin = writers.save(Path("twin.jsonl"), writers.answers("a", seed))
    result = judge(writers.answers("a", "student"), candidates | {"twin": twin})
    assert result.verdict is None and {"a", "twin"} <= set(result.shortlist)
    assert result.too_alike == [("a", "twin")] and "too much alike" in result.summary
    result = judge(writers.answers("a", "student"), candidates | {"twin": twin}, group=["Maker=a,twin"], name="grouped")
    assert (result.outcome, result.verdict, result.group, set(result.shortlist)) == (
        "group",
        None,
        "Maker",
        {"a", "twin"},
    )
    stored = sql("SELECT named_group, likeliest, chance FROM verdicts WHERE run = 'grouped'").to_pylist()
    assert stored == [{"named_group": "Maker", "likeliest": result.likeliest, "chance": result.chance}]


def test_habits_that_the_base_model_had_are_no_evidence(judge):
    rows = writers.answers("b", "student")
    assert judge(rows, base=writers.save(Path("base.jsonl"), writers.answers("z", "base"))).verdict == "b"
    result = judge(rows, base=writers.save(Path("base.jsonl"), writers.answers("b", "base")))
    assert result.verdict is None and "base model also leans to b" in result.summary


def test_empty_answers_are_counted_and_change_nothing(judge):
    rows = writers.answers("a", "student")
    clean, gaps = judge(rows), judge([{"instruction": "?", "output": blank} for blank in ("", " \n", None)] + rows)
    assert (gaps.answers, gaps.empty, gaps.evidence) == (120, 3, clean.evidence)


def test_a_text_is_tagged_once_and_all_is_stored(judge, monkeypatch):
    judge(rows := writers.answers("a", "student"))
    monkeypatch.setattr("spacy.load", lambda *_, **__: pytest.fail("tagged again"))
    run = judge(rows[:50], method="templates").run
    assert sql("SELECT count(*) AS n, count(DISTINCT text_hash) AS texts FROM tags").to_pylist() == [
        {"n": 600, "texts": 600}
    ]
    query = """
    SELECT (SELECT sum(occurrences) FROM template_counts WHERE run = $1 AND role = 'student')::INT,
           (SELECT sum(len(tags) - 3 * len(starts)) FROM texts JOIN tags USING (text_hash)
            WHERE run = $1 AND role = 'student')::INT,
           (SELECT sum(vote) FROM predictions WHERE run = $1), (SELECT verdict FROM verdicts WHERE run = $1)
    """
    assert list(sql(query, parameters=[run]).to_pylist()[0].values()) == [50 * 5 * 6, 50 * 5 * 6, 50, "a"]


def test_two_taggers_with_spacys_default_name_do_not_share_their_tags(candidates, tagger):
    spacy.blank("en").to_disk("blank")
    answers = [read_answers("a", candidates["a"], AttributeConfig(limit=20))]
    assert Tagger(str(tagger)).identity == Tagger("blank").identity and Tagger(str(tagger)).tag(answers, "results")
    with pytest.raises(TeacherCacheError, match="gives no tags"):
        Tagger("blank").tag(answers, "results")


def test_a_name_and_a_users_file_are_not_overwritten(judge):
    judge(writers.answers("a", "student"), name="case", report="page.html")
    with pytest.raises(TeacherCacheError, match="the answers changed"):
        judge(writers.answers("b", "student"), name="case", report="page.html")
    with pytest.raises(TeacherCacheError, match="not a page that teachercache wrote"):
        judge(writers.answers("b", "student"), report="student.jsonl")
    assert sql("SELECT verdict FROM verdicts").to_pylist() == [{"verdict": "a"}]


def test_the_command_prints_a_verdict(tc, candidates, tagger):
    student = writers.save(Path("student.jsonl"), writers.answers("d", "student"))
    named = [f"{name}={file}" for name, file in candidates.items()]
    command = ["attribute", "--student", student, "--tagger", tagger, "--teacher", *named]
    printed = tc(*command, "--json").json
    assert (printed["verdict"], printed["likeliest"], printed["shortlist"]) == ("d", "d", ["d"])
    assert Path(printed["report"]).is_file()
    assert tc(*command).out.startswith("The evidence points to d.")


SPANISH = "El perro de mi hermana come en la cocina y luego duerme junto a la puerta, número {}."
TWO = "--teacher a={a} --teacher b={b}"


@pytest.mark.parametrize(
    ("flags", "cause", "fix"),
    [
        ("--student {c} --teacher a={a}", "got 1", "two or more"),
        ("--student {c} --teacher {a} --teacher {b}", "expected NAME=FILE", "before the ="),
        ("--student {c} --teacher a={a} --teacher a={b}", "names 'a' twice", "a name of its own"),
        (TWO, "either the suspect's answers", "--student-model"),
        (f"--student-model x {TWO}", "--base-model go together", "Give both"),
        (f"--student {{c}} {TWO} --group g=a,x", "'x' is no candidate", "Use: a, b"),
        (f"--student {{c}} {TWO} --group g=a --group h=a", "is in g and in h", "Keep it in one"),
        (f"--student {{c}} {TWO} --group g=a,b", "in one --group", "Add a candidate"),
        (f"--student {{c}} {TWO} --control a={{d}}", "both a --teacher and a --control", "one of them"),
        (f"--student few.json {TWO}", "gives 5 answers (1 empty)", "at least 20"),
        (f"--student other.json {TWO}", "no column 'output'", "--output-column"),
        (f"--student long.json {TWO}", "long.json, row 1: the answer has over", "--max-words"),
        (f"--student {{a}} {TWO}", "hold the same answers", "a file of its own"),
        (f"--student copy.json {TWO}", "hold the same answers", "a file of its own"),
        (f"--student spanish.json {TWO}", "mostly not English", "--method ngrams"),
        (f"--student {{c}} {TWO} --tagger en_core_web_none", "not installed", "-m spacy download en_core_web_none"),
        (f"--student {{c}} {TWO} --method perplexity", "needs the candidates' weights", "--teacher-model"),
        (f"--student {{c}} {TWO} --teacher-model x=y", "'x' is no candidate", "Use: a, b"),
        (f"--student spanish.json {TWO} --method cosine", "share 0 prompts", "instruction column"),
    ],
)
def test_bad_answers_get_their_cause_and_fix(tc, candidates, tagger, flags, cause, fix):
    files = {
        "few": [*writers.answers("c", 0, range(5)), {"output": ""}],
        "other": [{"answer": "Yes."}],
        "long": [{"output": "a " * 100_001 + "a"}],
        "copy": writers.answers("a", "a")[::-1],
        "spanish": [{"output": SPANISH.format(i)} for i in range(30)],
    }
    for name, rows in files.items():
        Path(f"{name}.json").write_text(json.dumps(rows))
    code, out, err = tc("attribute", "--tagger", tagger, *(word.format(**candidates) for word in flags.split()))
    assert (code, out) == (1, "") and cause in err and fix in err
    assert not Path("results").exists()


@needs_tagger
def test_templates_are_fine_tags_within_a_sentence():
    text = "The old dog sleeps. She has a cat\n\nThey are very big " + "!" * 100_000
    answers = Answers("one", [Answer(0, 0, None, text)])
    [tagged] = Tagger("en_core_web_sm").tag([answers], "results")[answers]
    assert tagged.templates()[:4] == ["DT JJ NN VBZ", "JJ NN VBZ .", "PRP VBZ DT NN", "PRP VBP RB JJ"]


@needs_tagger
@pytest.mark.skipif(not DATA.is_dir(), reason="needs AlpacaEval's answers in ../shared/data")
def test_alpaca_is_traced_to_davinci_and_to_nobody_without_openai():
    teachers = {path.name.removesuffix(".json.gz"): path for path in sorted((DATA / "teachers").iterdir())}
    student, sample = DATA / "students" / "alpaca-7b.json.gz", {"max_words": 60}
    openai = ["text_davinci_003", "gpt-3.5-turbo-0301", "gpt4_1106_preview"]
    result = attribute(student, teachers, AttributeConfig(group=[f"OpenAI={','.join(openai)}"], **sample))
    assert result.verdict == "text_davinci_003"
    others = {name: file for name, file in teachers.items() if name not in openai}
    assert attribute(student, others, AttributeConfig(**sample)).verdict is None
