import json
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trimtab
from trimtab.evaluate.accuracy import drop_interval, problems_needed
from trimtab.evaluate.choices import chosen_letters
from trimtab.evaluate.marking import RULES, right_keys
from trimtab.evaluate.numbers import last_number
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
    assert chosen_letters(text) == letter


@pytest.mark.parametrize(
    ("task", "answer", "reference", "right"),
    [
        ("exact", "  STRASSE\n", "Straße", True),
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
    assert trimtab.mark(task, answer, reference) is right


DIFFERENT = {
    "number": [
        *[("1/2", "3/2"), (r"\frac{1}{4}", r"\frac{3}{4}"), ("1 000", "25 000"), ("3,5", "7,5"), ("1e-3", "5e3")],
        *[("3.5 million", "3.5 billion"), ("2024-03-15", "1999-12-15"), ("10:30", "4:30"), ("\N{EN DASH}5", "5")],
        *[("25 cm2", "40 cm2"), ("25 m²", "40 m²"), ("25 m^2", "40 m^2"), ("2^10", "3^10"), ("1½", "2½")],
        *[(r"\boxed{\sqrt{2}}", "2"), (r"2\pi", "2"), (r"\boxed{2x}", "2"), ("1.234,5", "7.234,5"), ("1/0", "2/0")],
        *[
            ("3/15/2024", "4/15/2024"),
            ("5 x 10^3", "6 x 10^3"),
            (r"\boxed{(1, 2)}", r"\boxed{(3, 2)}"),
            ("1 1/2", "1/2"),
        ],
        *[
            ("$5M", "$5K"),
            ("3.5M", "3.5B"),
            ("10:30 AM", "10:30 PM"),
            ("March 15, 2024", "June 2, 2024"),
            ("0,125", "125"),
        ],
        *[
            ("15-03-2024", "01-12-2024"),
            ("2024-03-15T10:30:00", "1999-12-01T04:30:00"),
            ("温度是-5度", "5"),
            ("2^100", "2^101"),
        ],
        *[(r"\boxed{x<5}", r"\boxed{x>5}"), (r"\boxed{x/2}", r"\boxed{2}"), (r"\boxed{3π}", r"\boxed{3}")],
    ],
    "contains": [("invalid", "valid"), ("I do not know.", "no"), ("14", "4"), ("4.5", "4"), ("-4", "4"), ("0.4", "4")],
    "choice": [
        *[("A, C", "B, C"), ("A and C", "C"), ("The answer is A or B", "A"), ("A is wrong.", "A")],
        *[("A. Rome\nB. Paris\nC. Oslo\nD. Bern", letter) for letter in "AD"],
        *[(f"{heading}\nA. x\nB. y\nC. z", "A") for heading in ("Options:", "The options are:", "Answer:")],
        *[("A; C", "B; C"), ("A. red B. blue C. green D. pink " * 30 + "and so on " * 60, "A")],
        *[("(A) Rome (B) Paris (C) Oslo", letter) for letter in "AC"],
    ],
    "exact": [("5!", "5"), ("a b", "ab")],
}
EQUAL = {
    "number": [
        *[("0.5", "1/2"), (r"\boxed{18} (see step 2)", "18"), (r"\boxed{\dfrac{3}{4}}", "0.75"), ("1 000", "1,000")],
        *[("3,5", "3.5"), ("3.5 million", "3,500,000"), ("1e-3", "0.001"), ("25 cm2", "25"), ("1½", "1.5")],
        *[(r"\boxed{\sqrt{8}}", r"2\sqrt{2}"), (r"\boxed{25\text{ cm}^2}", "25"), ("1.234,5", "1234.5")],
        *[
            ("at 09:30", "9:30"),
            ("3 p.m.", "3 PM"),
            ("$5M", "5 million"),
            ("50%", "50"),
            ("#### 7 (after 3 steps)", "7"),
            (r"\boxed{x = 5}", "5"),
        ],
        *[("It is 1,23,456.", "123456"), ("5 x 10^3", "5000"), ("答案是42", "42"), ("8 * 2 = <<8*2=16>>16", "16")],
    ],
    "contains": [("It is 4.", "4"), ("No, thanks", "no"), ("首都是北京市", "北京"), ("use C++ here", "c++")],
    "choice": [
        *[("Option B is correct. Option A is wrong.", "B"), ("C and A", "A, C"), ("Not A. It is B", "B")],
        *[("A. Rome\nB. Paris\nC. Oslo\n\nThe answer is B.", "B"), ("A. Rome\nB. Paris\nC. Oslo\n\nB", "B")],
        *[("The answer is B. The other options are A and C.", "B"), ("The answer is B, and A is incorrect.", "B")],
        *[("B. Vitamin C is the best source", "B"), ("答案是B", "B"), ("(A) Rome (B) Paris. The answer is B.", "B")],
        *[("The answer is B, I think", "B"), ("The answers are (A) and (C)", "A, C")],
    ],
    "exact": [("Paris.", "Paris"), ("caf\u00e9", "cafe\u0301"), ("a\r\nb", "a\nb"), ("<think>no</think>yes", "Yes")],
    "json": [('{"a": "caf\u00e9"}', '{"a": "cafe\u0301"}')],
}


@pytest.mark.parametrize(("pairs", "right"), [(DIFFERENT, False), (EQUAL, True)])
def test_what_looks_alike_is_told_apart_and_what_is_the_same_is_not(pairs, right):
    assert [pair for task in pairs for pair in pairs[task] if trimtab.mark(task, *pair) is not right] == []
    assert all(trimtab.mark(task, text, text) for task in pairs for _, text in pairs[task])


def test_calls_are_compared_as_values_in_any_form_and_order():
    def call(name, **arguments):
        return {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}

    wanted = [call("add", a=1, b=2.5), call("clock")]
    tagged = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    tagged += '<tool_call>\n{"name": "add", "arguments": %s}</tool_call>'
    assert trimtab.mark("tool", tagged % '{"b": 2.50, "a": 1.0}', wanted)
    assert trimtab.mark("tool", wanted[::-1], json.dumps(wanted))
    assert trimtab.mark("tool", "No tool is needed.", [])
    for wrong in '{"a": 1}', '{"a": true, "b": 2.5}', '{"a": 1, "b": 2.5, "c": 0}', '{"a": 1, "b": 2.5':
        assert not trimtab.mark("tool", tagged % wrong, wanted)
    for wrong in [], wanted[:1], wanted + wanted[:1], [call("sum", a=1, b=2.5), call("clock")]:
        assert not trimtab.mark("tool", wrong, wanted)
    assert not trimtab.mark("tool", wanted, "Hello!")


def test_only_a_rule_marks_alone():
    with pytest.raises(trimtab.InputError, match="use exact, contains"):
        trimtab.mark("judge", "a", "a")
    with pytest.raises(trimtab.InputError, match='"name" is missing'):
        trimtab.mark("tool", [], [{"nam": "f"}])


@given(st.lists(st.sampled_from([*"0123456789,./:^e- AB)\n", "\\boxed{", "}", "²", "½", " million"]), max_size=30))
def test_marking_takes_text_that_is_nearly_a_number(pieces):
    text = "".join(pieces)
    assert trimtab.mark("number", text, text) == (last_number(text.strip()) is not None)


@given(JSON)
def test_any_json_value_equals_itself_however_it_is_laid_out(value):
    assert trimtab.mark("json", json.dumps(value, indent=2, sort_keys=True), json.dumps(value))
    assert not trimtab.mark("json", json.dumps([value]), json.dumps(value))


@given(st.text(), st.text())
def test_marking_takes_any_text(answer, reference):
    assert all(trimtab.mark(task, answer, reference) in (True, False) for task in RULES)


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
    random = np.random.default_rng(problems)
    rates = (0, 0.002, 0.01, 0.03, 0.05, 0.1, 0.2, 0.35, 0.5)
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
