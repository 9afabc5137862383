import pytest


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train --validation a.txt --validation=b.txt", "Give --validation a.txt or --validation b.txt, not both"),
        ("train --kd logits --kd attention", "Give --kd logits or --kd attention, not both"),
        ("runs --results a --results b", "Give --results a or --results b, not both"),
    ],
)
def test_two_values_for_a_flag_that_takes_one_are_refused(tc, words, said):
    outcome = tc(*words.split())
    assert outcome.code == 1
    assert said in outcome.err


def test_a_later_number_or_switch_replaces_an_earlier_one(tc):
    said = tc("cache", "build", "gone.txt", "--out", "c", "--top-k", 2, "--top-k=1", "--bos", "--no-bos").err
    assert said.splitlines()[:2] == ["--top-k 1 replaces --top-k 2.", "--no-bos replaces --bos."]


def test_the_same_value_twice_is_taken(tc):
    assert tc("runs", "--results", "a", "--results=a", "--json", "--json").json == []
