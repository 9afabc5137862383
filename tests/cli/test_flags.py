import pytest


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train --steps 2 --steps=1", "Give --steps 2 or --steps 1, not both"),
        ("runs --results a --results b", "Give --results a or --results b, not both"),
        ("cache build a.txt --out c --bos --no-bos", "Give --bos or --no-bos, not both"),
    ],
)
def test_two_values_for_a_flag_that_takes_one_are_refused(tc, words, said):
    outcome = tc(*words.split())
    assert outcome.code == 1
    assert said in outcome.err


def test_the_same_value_twice_is_taken(tc):
    assert tc("runs", "--results", "a", "--results=a", "--json", "--json").json == []
