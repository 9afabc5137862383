import csv
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel

import tiny
import writers
from teachercache import TeacherCacheError, sql
from teachercache.attribution import AttributeConfig, StudyConfig, attribute, study
from teachercache.attribution.methods.neural import bertscores
from teachercache.attribution.methods.scores import splits


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    AutoModel.from_config(tiny.model("bert", initializer_range=0.05).config).save_pretrained(folder)
    tiny.tokenizer(pad_token="<end>").save_pretrained(folder)
    return folder


def student(habits, prompts=range(120)):
    return writers.save(Path(f"student-{habits}.jsonl"), writers.answers(habits, f"student {habits}", prompts))


@given(first=st.integers(0, 120), size=st.integers(1, 120), repeats=st.integers(1, 2))
def test_no_prompt_is_in_both_a_classifiers_training_and_test_data(first, size, repeats):
    train = np.tile(np.arange(100, dtype=np.uint64), 3)
    labels = np.repeat(np.arange(3), 100)
    test = np.tile(np.arange(first, first + size, dtype=np.uint64), repeats)
    parts = list(splits(train, labels, test))
    assert sorted(np.concatenate([asked for _, asked in parts])) == list(range(len(test)))
    for seen, asked in parts:
        assert len(seen) >= 90
        assert set(train[seen]).isdisjoint(test[asked])


@pytest.mark.parametrize("method", ["templates", "bow", "ngrams", "bert", "cosine", "bertscore"])
def test_each_of_the_papers_methods_finds_a_plain_teacher(candidates, tagger, encoder, method, monkeypatch):
    monkeypatch.setattr("teachercache.attribution.methods.neural.LEARNING_RATE", 1e-2)
    monkeypatch.setattr("teachercache.attribution.methods.neural.EPOCHS", 6)
    config = AttributeConfig(method=method, tagger=tagger, bert_model=encoder, bert_tokens=48)
    rows = [row | {"output": f"{row['output']} Yes."} for row in writers.answers("b", "b", range(50))]
    result = attribute(writers.save(Path("mimic.jsonl"), rows), {name: candidates[name] for name in "abc"}, config)
    assert result.likeliest == "b"
    assert result.verdict is None


def test_cosine_is_between_word_counts():
    rows = {"s": "red red blue", "a": "red green", "b": "?"}
    files = {
        name: writers.save(Path(f"{name}.jsonl"), [{"instruction": str(i), "output": text} for i in range(20)])
        for name, text in rows.items()
    }
    attribute(files.pop("s"), files, AttributeConfig(method="cosine"))
    scores = sql("SELECT avg(score) AS score FROM predictions GROUP BY candidate ORDER BY candidate")["score"]
    assert scores.to_pylist() == pytest.approx([2 / math.sqrt(5 * 2), 0])


def test_bertscore_is_one_for_a_copy_and_ignores_padding(encoder):
    config = AttributeConfig(bert_model=encoder)
    a, b = tiny.LINES[:2]
    [[alone]], [[copy, padded, _]] = bertscores(config, [([a], [b]), ([a], [a, b, b * 9])])
    assert copy == pytest.approx(1)
    assert padded == pytest.approx(alone, abs=1e-5)
    assert padded < 0.99


def test_perplexity_is_under_each_candidates_weights(candidates, teacher):
    config = AttributeConfig(method="perplexity", teacher_model=[f"a={tiny.save('other', seed=1)}", f"b={teacher}"])
    attribute(student("b", range(20)), {name: candidates[name] for name in "ab"}, config)
    query = """
    SELECT score, output FROM predictions JOIN texts USING (item)
    WHERE role = 'student' AND item = 7 AND candidate = 'b'
    """
    [row] = sql(query).to_pylist()
    ids = [0, *tiny.tokenizer().encode(row["output"])]
    assert row["score"] == pytest.approx(tiny.logprob(tiny.load(teacher), ids) / (len(ids) - 1), rel=1e-4)


def test_a_study_scores_methods_against_the_known_teachers(tc, candidates, teacher):
    """The last student is given with the wrong teacher, so a good method is right for two of three."""
    teachers = {"a": candidates["a"], "b": candidates["b"], "+c": candidates["c"]}
    students = [("a", student("a")), ("b", student("b")), ("b", student("c"))]
    methods = ["combined", "bow", "cosine", "perplexity"]
    config = StudyConfig(method=methods, teacher_model=[f"{name}={teacher}" for name in teachers], limit=70)
    tables = study(students, teachers, "out", config).tables
    bow = tables["table-2"].rows[0]
    assert bow[:3] == ["bow", 210, pytest.approx(2 / 3, abs=0.05)]
    assert tables["table-3"].header == ["method", "50", "200"]
    assert tables["verdicts"].rows[0] == ["combined", 3, 2, 2]
    query = """
    SELECT avg(vote) AS a FROM predictions JOIN verdicts USING (run, method, student)
    WHERE method = 'bow' AND candidate = true_teacher
    """
    assert sql(query)["a"].to_pylist() == [pytest.approx(bow[2])]
    figures = {"figure-2", "figure-3", "figure-5", "confusion"}
    assert {path.stem for path in Path("out").iterdir()} == {"index", *tables, *figures}
    assert list(csv.reader(Path("out/table-1.csv").read_text().splitlines()))[3][:2] == ["student of a", "'+c"]

    # A smaller study in the same folder leaves none of the first one's files.
    flags = [f"--teacher={name}={candidates[name]}" for name in "ab"]
    _, out, err = tc("attribute-study", *flags, f"--student=a={students[0][1]}", "--method=bow", "--out=out")
    assert "Table 2" in out
    assert "Figure 2 needs --method perplexity" in err
    assert {path.stem for path in Path("out").iterdir()} == {"index", "table-2", "table-3", "verdicts", "confusion"}
    with pytest.raises(TeacherCacheError, match="holds other files"):
        study(students, teachers, ".", config)
