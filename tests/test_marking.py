import json
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.evaluate.accuracy import drop_interval, problems_needed
from trimtab.evaluate.marking import TASKS, chosen_letter, is_right, last_number, right_keys
from trimtab.text.reasoning import without_reasoning

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[("So 1,000.", 1000), ("$5.00", 5), ("it is -3", -3), ("\\boxed{7}", 7), ("3 + 4\n#### 1,234,567", 1234567)],
        *[("10-3", 3), ("COVID-19", 19), ("-$4.50", -4.5), ("$-4", -4), ("\N{MINUS SIGN}2", -2), ("1,2,3", 3)],
        *[("about .5", 0.5), ("\\boxed{\\$1{,}250}", 1250), ("He has 12.", 12), ("**72** clips", 72), ("done.5", 5)],
        ("no digits", None),
    ],
)
def test_the_last_number_is_read_as_people_write_it(text, number):
    assert last_number(text) == number


@given(st.decimals(-(10**12), 10**12, places=2), st.sampled_from(["{}", "{:,}", "\\boxed{{{:,}}}", "3 cost {:,}."]))
def test_any_number_is_read_back(number, form):
    assert last_number(form.format(number)) == Decimal(number)


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        *[("B", "B"), ("b", "B"), ("(C)", "C"), ("D. Paris", "D"), ("**A**", "A"), ("A) 12", "A"), ("C\nBecause", "C")],
        *[("A cat is no fish, so the answer is (B).", "B"), ("Answer: c", "C"), ("I think it is D", "D")],
        *[("A) is wrong. The correct option is B.", "B"), ("\\boxed{\\text{E}}", "E"), ("I'd pick option C here", "C")],
        *[("The answer is A because it is big.", "A"), ("A is correct.", "A"), ("Answer: A since B is wrong", "A")],
        *[("C is correct, not (A)", "C"), ("B - vitamin C", "B"), ("Answer: I think D", "D")],
        *[("The answer is a cat", None), ("A dog barks", None), ("e.g. nothing", None), ("", None)],
    ],
)
def test_the_chosen_option_is_found(text, letter):
    assert chosen_letter(text) == letter


@pytest.mark.parametrize(
    ("task", "answer", "reference", "right"),
    [
        ("exact", "  STRASSE\n", "Straße", True),
        ("exact", "Paris.", "paris", False),
        ("contains", "It is PARIS, of course", " paris ", True),
        ("contains", "Par", "Paris", False),
        ("contains", "anything", " ", False),
        ("number", "no idea", "none either", False),
        ("number", "$5.00", "#### 5", True),
        ("choice", "The answer is B.", "b", True),
        ("json", 'Here:\n```json\n{"b": [1.0], "a": null}\n```', '{"a": null, "b": [1]}', True),
        ("json", '{"a": 1}', '{"a": true}', False),
        ("json", "[true]", "[1]", False),
        ("json", "nothing", "null", False),
        ("json", "null", "null", True),
        ("json", "[" * 100_000, "[]", False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_each_task_marks_as_documented(task, answer, reference, right):
    assert is_right(task, "", answer, reference) is right


@given(JSON)
def test_any_json_value_equals_itself_however_it_is_laid_out(value):
    assert is_right("json", "", json.dumps(value, indent=2, sort_keys=True), json.dumps(value))
    assert not is_right("json", "", json.dumps([value]), json.dumps(value))


@given(st.text(), st.text())
def test_marking_takes_any_text(answer, reference):
    assert all(is_right(task, "", answer, reference) in (True, False) for task in TASKS)


def test_keys_are_marked_one_by_one():
    assert right_keys('{"a": 1, "b": 3, "d": 0}', '{"a": 1, "b": 2, "c": null}') == {"a": True, "b": False, "c": False}
    assert right_keys("broken", '{"a": 1}') == {"a": False}


@pytest.mark.parametrize(
    ("prompt", "answer", "final"),
    [
        ("", "<think>3 + 5</think>\n\n8", "8"),
        ("assistant\n<think>\n", "3 + 5</think>8", "8"),
        ("assistant\n<think>\n", "cut off at 8", ""),
        ("", "<think>cut off at 8", ""),
        ("", "<|channel|>analysis<|message|>3<|end|><|start|>assistant<|channel|>final<|message|>8", "8"),
        ("", "<think>3</think><response>8</response>", "8"),
        ("<think>\n\n</think>\n\n", "8", "8"),
    ],
)
def test_reasoning_is_taken_out(prompt, answer, final):
    assert without_reasoning(answer, prompt) == final


@pytest.mark.parametrize("problems", [30, 100, 1000])
def test_the_interval_covers_the_true_drop(problems):
    random, rates = np.random.default_rng(problems), (0, 0.002, 0.01, 0.03, 0.05, 0.1, 0.2, 0.35, 0.5)
    for p_lost in rates:
        for p_gained in rates:
            draws = random.multinomial(problems, [p_lost, p_gained, 1 - p_lost - p_gained], 20_000)
            outcomes, counts = np.unique(draws[:, 0] * (problems + 1) + draws[:, 1], return_counts=True)
            low, high = np.array([drop_interval(*divmod(one, problems + 1), problems) for one in outcomes.tolist()]).T
            covered = counts[(low <= p_lost - p_gained) & (p_lost - p_gained <= high)].sum() / counts.sum()
            assert covered >= 0.93, (p_lost, p_gained, covered)


def test_the_interval_is_bonett_and_prices():
    # The worked example of `ci.prop.ps` in R's statpsych, which is Bonett's own package.
    assert drop_interval(26, 4, 48) == pytest.approx((0.2548067, 0.6251933), abs=1e-6)


def test_the_problems_needed_would_settle_it():
    needed = problems_needed(6, 4, 100, limit=0.05)
    assert drop_interval(0.06 * needed, 0.04 * needed, needed)[1] <= 0.05
    assert drop_interval(0.054 * needed, 0.036 * needed, 0.9 * needed)[1] > 0.05
    assert problems_needed(30, 0, 100, limit=0.05) is None  # it is settled
    assert problems_needed(7, 2, 100, limit=0.05) is None  # the drop is the limit
