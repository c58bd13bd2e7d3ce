"""Finding an answer in a text, and comparing answers."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from reasoning_core import search
from reasoning_core.search import _answers, _grading, _math_process


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{1} or rather \boxed{\frac{1}{2}}, from 3", r"\frac{1}{2}"),
        ("48 + 24 = 72\n#### 1,072", "1,072"),
        ("The answer is: -$3.50, for 2 people.", "-$3.50"),
        ("**Answer:** 7 - 3 = 4 apples", "4"),
        (r"The final answer is $\sqrt{2}$.", r"\sqrt{2}"),
        ("The answer is (B) 12", "B"),
        ("The answer is Paris.", "Paris"),
        ("She has 10-3 left, so 7.", "7"),
        ("Take 1,2,3", "3"),
        ("#### Step 2: double\nSo he has 14 apples.", "14"),
        ("The answer is 12, since x = 3 and y = 4.", "12"),
        ("The answer is:\n\\[\n42\n\\]", "42"),
        ("The answer is $5 for a total of $10", "5"),
        (r"Answer: $\$18$", r"\$18"),
        ("The answer is 2x+1", "2x+1"),
        (r"\boxed{42}. Let me recheck: 7*6 \boxed{", "42"),
        (r"cut short at 5 \boxed{1", "1"),
        ("Let me see.\nYes.", "Yes"),
        (" \n", None),
        ("The correct answer is B. 42 joules", "B"),
        ("**Answer:** **(C)** 12 m", "C"),
        ("The answer is option D because 3 > 2.", "D"),
        ("The answer is A bird", "A bird"),
        ("<answer>42</answer> That took 3 steps.", "42"),
        ("<answer>\nx^2+1\n</answer> by 2 ways", "x^2+1"),
        (r"So the probability is $\frac{1}{2}$.", r"\frac{1}{2}"),
        (r"It is \(x = 2\sqrt{3}\) then", r"2\sqrt{3}"),
        (r"It is \frac{3}{4} of it", r"\frac{3}{4}"),
        ("So 7 is the value of $x$.", "7"),
        ("The answer is (3, -1).", "(3, -1)"),
        ("So it lies in [1, 2).", "[1, 2)"),
        ("The answer is 2 and 3.", "2, 3"),
        ("The answer is 5 1/2", "5 1/2"),
        ("The answer is 3:45 pm", "3:45"),
        ("It weighs 6.6e-34 kg", "6.6e-34"),
        ("### Final Answer\n72 clips in 2 months", "72"),
        ("**Answer:**\n1. Halve 48.\n2. Add, to get 72.", "72"),
        ("So it can carry **96 people in 2 days**.", "96"),
        ("3 + 4 = 7\nShe has 7 apples after 2 days.", "7"),
        ("3 + 4 = 7\nAnswer: After 2 days she has 7 apples.", "7"),
        *((text, "B") for text in ["B. Paris", "**B) Paris**\nSince 987.", "In 1789, Paris.\n\nB"]),
        *((rf"\boxed{{{inner}}}", "B") for inner in [r"\textbf{(B) } 42", r"\text{B. 42 J}"]),
        ("The answer is B (Paris).", "B"),
        ("The best choice is C, since 3 is prime.", "C"),
        ("the correct answer is option (c).", "C"),
        ("A. Halve 8.\nB. Add 3, to get 7.", "7"),
        ('{"answer": "B", "confidence": 0.9}', "B"),
        ("The answer is 42. I hope this answer is helpful.", "42"),
        ("Answer: 42\nTell me if the answer is unclear!", "42"),
        ("Answer: The total cost of the 3 books is $45.", "45"),
        ("**Answer:** In 4 weeks, Janet earns $72.", "72"),
        ("So Janet earns $72 in 4 weeks.", "72"),
        ("The answer is Yes, because 7 is prime.", "Yes"),
        ("The answer is (3, -1) as shown.", "(3, -1)"),
        *(
            (f"The answer is {formula}.", formula)
            for formula in ["2\u221a3", "pi/2", "3 + 4i", "{1, 2, 3}", "10 000", "x > 3", "H2O"]
        ),
        ("It comes to 8.\nThe answer is correct.", "8"),
    ],
)
def test_answers_are_found(text, answer):
    assert search.extract_answer(text) == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("First:\n1. Add.\n2.", None),
        ("The answer is 4", None),
        ("The answer is 4.", None),
        ("The answer is 42. To check,\n1. add", "42"),
        (r"So \boxed{42} and 7", "42"),
    ],
)
def test_a_text_that_is_cut_has_only_what_it_stated_in_full(text, answer):
    assert _answers.stated_answer(text, is_cut=True) == answer


SAME = [
    ("51.0", "51"),
    (r"\$1{,}000", "1000"),
    (r"\frac{1}{2}", ".5"),
    ("yes", r"\text{Yes}"),
    ("280", r"280\ \text{feet}"),
    ("1250", "\uff11\u00a0250"),
    ("x^2", "x\u00b2"),
    ("36", "36 people"),
    ("5 pounds", "5 lbs"),
    ("5 metres", "5 m"),
    ("3", "3 months"),
    ("25", "25\u00b0C"),
    ("42", "**42**"),
    ("5.5", "5\u00bd"),
    ("-5", "\u20135"),
    (r"\{1,2,3\}", "{3, 2, 1}"),
    ("25", "25ml"),
    (r"90^\circ", "90"),
    (r"\frac14", r"\dfrac{1}{4}"),
    (r"\text{(B)}", "B"),
    (r"2\frac{1}{2}", "2.5"),
    ("5 1/2", "5.5"),
    (r"\frac{x^2}{y^2}", "x^2/y^2"),
    (r"2\sqrt{2}", "\u221a8"),
    ("1/3", "0.333333"),
    (r"50\%", "0.5"),
    ("7", "x = 7"),
    ("(3,-1)", r"\left(3, -1\right)"),
    ("6.6e-34", r"6.6\times10^{-34}"),
    ("1.5 million", "1,500,000"),
    ("2", r"2:00\ \text{pm}"),
    ("x > 1", "1 < x"),
]
DIFFERENT = [
    ("1", "-1"),
    ("1 2", "12"),
    ("a", "b"),
    (r"1\frac{4}{5}", r"\frac{14}{5}"),
    ("0.0000001", "0.0000005"),
    ("(0.0000001, 1)", "(0.0000002, 1)"),
    (r"6.6\times10^{-34}", r"1.6\times10^{-19}"),
    ("10^{-400}", "10^{-401}"),
    ("10^{-20}", "0"),
    ("1000000", "1000001"),
    ("listen", "silent"),
    ("listen 2", "silent 2"),
    ("5 cm", "5 m"),
    ("5 million", "5"),
    ("5 m", "5 mm"),
    ("5 minutes", "5 months"),
    ("2 sin x", "2 cos x"),
    *(("2", f"2 {words}") for words in ["hundred", "xy", "ln x", "dozen", "thirds"]),
    ("3-2", "3:02"),
    ("H2O", "HO2"),
    ("2t", "2"),
    ("3:30", "1:10"),
    ("2024-01-05", "2018"),
    ("101_2", "101_3"),
    ("(1,2)", "(2,1)"),
    ("[0,1]", "(0,1)"),
]


@pytest.mark.parametrize("pair", SAME + DIFFERENT, ids=" | ".join)
def test_answers_are_compared_and_grouped_alike(pair):
    assert search.same_answer(*pair) == search.same_answer(*pair[::-1]) == (pair in SAME)
    assert len(set(map(_grading.Groups().number_of, pair))) == (1 if pair in SAME else 2)


def test_what_would_take_for_ever_is_given_up_on_any_thread():
    pairs = [("9^{9^{9^9}}", "2"), ("(10^{9})!", "3"), (r"\sqrt{12}", r"2\sqrt{3}"), (None, None)]
    with ThreadPoolExecutor(4) as threads:
        verdicts = list(threads.map(lambda pair: search.same_answer(*pair), pairs))
    assert verdicts == [False, False, True, False]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_has_a_worker_of_its_own():
    assert search.same_answer("2/4", "3/6")
    worker = _math_process._workers._idle[-1]._process
    if (child := os.fork()) == 0:
        is_right = search.same_answer("3/9", "4/12")
        os._exit(
            0 if is_right and _math_process._workers._idle[-1]._process.pid != worker.pid else 1
        )
    assert os.waitpid(child, 0)[1] == 0
    assert search.same_answer("5/10", "6/12")


@pytest.mark.parametrize("form", ["{}", r"\frac{{{}}}{{7}}", "x + {}"])
def test_an_answer_is_compared_only_with_those_near_it(form, monkeypatch):
    compared = []
    monkeypatch.setattr(_grading, "same_answer", lambda *pair: compared.append(pair))
    groups = _grading.Groups()
    answers = [form.format(number) for number in range(101, 161)]
    assert [groups.number_of(one) for one in answers * 2] == [*range(60)] * 2
    assert len(compared) < 10


def test_any_text_has_its_answer_found_without_an_error():
    pieces = [
        "\\boxed{",
        "}",
        "$",
        "answer is",
        "####",
        "\n",
        "1",
        ",",
        ".",
        "/",
        "0",
        "-",
        "9" * 5000,
    ]
    for seed in range(300):
        text = "".join(random.Random(seed).choices(pieces, k=12))
        answer = search.extract_answer(text)
        assert search.same_answer(answer, answer) == (answer is not None)
        assert not search.same_answer(answer, "123456")
