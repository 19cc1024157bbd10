import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verifier_rl.rewards import check_answer
from verifier_rl.rewards.answers import algebra, equality
from verifier_rl.rewards.answers.checking import check_answers, readable

FILES = sorted(Path(__file__).parent.glob("answer_cases*.jsonl"))
CASES = [json.loads(line) for file in FILES for line in file.read_text("utf-8").splitlines()]


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_each_reported_fault(case):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(check_answer, case["response"], case["gold"]).result() is case["correct"]


@pytest.mark.parametrize(
    ("gold", "given"),
    [
        (r"1,\!000,\!000", "1,000,000"),
        (r"\$1,\!657", "1657"),
        ("2500", r"2\,500"),
        (r"\sqrt{13}", "√13"),
        (r"\sqrt{x+1}", "√(x+1)"),
        (r"\sqrt[3]{16}", "∛16"),
        (r"x^{12}-1", "x¹²−1"),
        (r"\frac{3}{4}", "¾"),
        (r"\frac32", "1½"),
        (r"2\pi", "2π"),
        (r"6", "2×3"),
        (r"90^\circ", "90°"),
        (r"90^\circ", "90"),
        (r"(-\infty, 2]", "(-∞, 2]"),
        (r"(-\infty, 2]", "(-inf, 2]"),
        (r"3\sqrt{2}", "3*sqrt(2)"),
        (r"\sqrt{1+\sqrt{2}}", "sqrt(1+sqrt(2))"),
        (r"x^2", "x**2"),
        (r"\frac{1}{3}", "0.3333333"),
        (r"10^{-7}", "0.0000001"),
        ("0", r"\sqrt{8}-2\sqrt{2}"),
        ("52_8", "52_{8}"),
        ("52_8", "52₈"),
        ("52_8", "52"),
        (r"\text{A5}_{11}", "A5_{11}"),
        (r"(x+1)^2", "x^2+2x+1"),
        (r"\text{(C)}", "C"),
        (r"\text{Evelyn}", "evelyn"),
        (r"20\text{ miles}", "20"),
        (r"10\%", "10"),
        ("0.1", r"10\%"),
        ("12", "12 square units"),
        (r"12\pi", r"12\pi\,\mathrm{cm}^2"),
        (r"\frac\pi 2", r"\pi/2"),
        (r"\text{A,D}", "D, A"),
        ("0.0011_{2}", r"\frac{3}{16} = 0.0011_2"),
        (r"8\sqrt{3} \text { square inches}", r"8\sqrt{3}"),
        ("5", "x = 5"),
        ("1, -2", "-2, 1"),
        (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}"),
        ("She has 2 + 3 = 5.\n#### 1,005", "1005"),
        (r"So it is $\boxed{\frac{1}{2}}$.", "1/2"),
        (r"Hence $\boxed 2$.", "2"),
        ("$7$", "7."),
        (18, "18.0"),
        (1e-7, "0.0000001"),
        (0, "0"),
        ("xy", "yx"),
        ("x=1, y=2", "y=2, x=1"),
        ("x=1, y=2", "(1, 2)"),
        (r"1 \pm \sqrt2", r"1-\sqrt2, 1+\sqrt2"),
        (r"\{1, 2\}", "2, 1"),
        ("(1,2), (3,4)", "(3,4), (1,2)"),
        ("2:3", "4:6"),
        ("9:05", "09:05"),
        (r"5 \text{ centimeters}", r"5\,\mathrm{cm}"),
        (r"(2, 5]", r"5 \geq y > 2"),
        ("x^2+y^2=25", "2y^2=50-2x^2"),
        (r"\pi(R^2-r^2)", r"\pi(R-r)(R+r)"),
        ("5", "x = 2 + 3 = 5"),
        (r"\frac{1}{6}", r"0.1\overline{6}"),
        (r"['\frac12', 'half']", "0.5"),
        (True, "true"),
        ("n", "n"),
    ],
)
def test_other_spellings_of_a_right_answer(gold, given):
    assert check_answer(f"\\boxed{{{given}}}", gold) is True


@pytest.mark.parametrize(
    ("gold", "given"),
    [
        (r"10^{-20}", r"10^{-21}"),
        (r"(1, 0.0000001)", r"(1, 0.0000002)"),
        (r"x = 0.0000001", r"x = 0.0000002"),
        (r"\frac{x}{2^{98}}", r"\frac{x}{2^{99}}"),
        (r"\frac{\sqrt2}{10^{30}}", "0"),
        ("0", "0.00000001"),
        (r"2^{200}", r"2^{200}+1"),
        ("1000000", "1000000.5"),
        (r"\frac{1}{3}", "0.33"),
        ("1011_2", "1011_{3}"),
        (r"\text{A5}_{11}", "A5_{12}"),
        ("[1, 2)", "(1, 2]"),
        ("(1,2,3)", "(1,3,2)"),
        ("2 m", "2 t"),
        ("5", r"5 \text{ million}"),
        (r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}"),
        (r"10\%", r"0.1\%"),
        ("4", "3, 4"),
        ("4", r"4 \text{ or } 5"),
        ("4", r"\frac{4}{0}"),
        ("4", "4" * 5000),
        ("4", "{" * 400 + "5" + "}" * 400),
        (r"\text{even}", r"\text{odd}"),
        ("x=1, y=2", "x=2, y=1"),
        ("x=1, y=2", "2, 1"),
        ("(1,2), (3,4)", "(1,2)"),
        ("[3, 5]", "3 < x < 5"),
        ("2", "2m"),
        ("C", "(C) or (D)"),
        ("C", "(B) C"),
        ("4", r"3} or \boxed{4"),
        ("3, 4", r"3}. Or \boxed{5}. Or \boxed{4"),
        ("x+y=1", "0=0"),
    ],
)
def test_near_misses_are_wrong(gold, given):
    assert check_answer(f"\\boxed{{{given}}}", gold) is False


@given(st.fractions(max_denominator=10**9), st.fractions(max_denominator=10**9), st.integers(1, 9))
def test_fractions_compare_exactly(a, b, factor):
    def spell(x: Fraction, k):
        return f"{'-' * (x < 0)}\\frac{{{abs(x.numerator) * k}}}{{{x.denominator * k}}}"

    assert check_answer(f"\\boxed{{{spell(a, factor)}}}", spell(a, 1)) is True
    assert check_answer(f"\\boxed{{{spell(a, factor)}}}", spell(b, 1)) is (a == b)


@pytest.mark.parametrize(
    "gold",
    [
        None,
        "",
        "  ",
        float("nan"),
        r"\boxed{}",
        r"\frac{",
        [],
        "$",
        "The poem should speak of the sea, and of a ship that never comes home again.",
    ],
)
def test_a_gold_that_cannot_be_read_is_unknown(gold):
    assert (check_answer(r"\boxed{1}", gold), check_answer("no box", gold)) == (None, None)


def test_every_math500_gold_matches_itself(data):
    rows = [json.loads(line) for line in (data / "math500.jsonl").read_text("utf-8").splitlines()]
    golds = [row["answer"] for row in rows]
    assert check_answers([row["solution"] for row in rows], golds) == [True] * 500
    assert [gold for gold in golds if not readable(gold)] == []


def test_one_time_out_is_tried_again_and_two_are_not_remembered(monkeypatch):
    ask, lost = algebra._Worker.ask, [b""] * 3
    assert readable(r"7\sqrt{3}")
    monkeypatch.setattr(algebra._Worker, "ask", lambda *question: lost.pop() if lost else ask(*question))
    assert [check_answer(r"\boxed{\sqrt{147}}", r"7\sqrt{3}") for _ in range(2)] == [False, True]


PIECES = [*"12xR,:=()[]{}<-./ ", r"\text{", r"\pm", r"\{", r"\}", " or ", r"\frac", "cm", "e", r"\%", "(C)", r"\le "]
soup = st.lists(st.sampled_from(PIECES), max_size=9).map("".join)


@settings(max_examples=1500)
@given(soup, soup)
def test_the_rules_take_any_text_and_find_it_equal_to_itself(a, b):
    with mock.patch.object(equality, "equivalent", return_value=False):
        assert check_answer(f"<answer>{a}</answer>", b) in (True, False, None)
        assert equality.same(a, a)


def check_in_child(results):
    algebra.TIME_LIMIT = 1
    results.put([check_answer(r"\boxed{8^{8^{8^{8^8}}}}", "x"), check_answer(r"\boxed{\sqrt{18}}", r"3\sqrt2")])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_it_works_in_a_daemon_process_and_after_a_time_out(method):
    assert check_answer(r"\boxed{\sqrt{8}}", r"2\sqrt2")
    context = multiprocessing.get_context(method)
    results = context.Queue()
    context.Process(target=check_in_child, args=(results,), daemon=True).start()
    assert results.get(timeout=90) == [False, True]
    assert check_answer(r"\boxed{\sqrt{12}}", r"2\sqrt3")
