import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier_rl.configs.grpo import SumsConfig
from verifier_rl.experiments.cli import main
from verifier_rl.experiments.runs.grpo import sums
from verifier_rl.rewards import check_answer

problems = st.text("01234", min_size=2, max_size=10)


def test_the_worked_example():
    assert (sums.solve("342"), sums.gold("342")) == ("3+4=2\n2+2=4\n\\boxed{24}", "24")


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("3+4=1\n1+2=3\n\\boxed{13}", [False, True, True]),
        ("3+4=2\n0+2=2\n\\boxed{22}", [True, False, True]),
        ("3+4=2\n2+0=2\n\\boxed{24}", [True, False, False]),
        ("3+4=2", [True, False, False]),
        ("3+4=2\n2+2=4\n\\boxed{24}\n0+0=0", [True, True, True, False]),
        ("", [False, False, False]),
    ],
)
def test_each_step_is_judged_given_those_before_it(text, want):
    assert sums.check_steps("342", text) == want


@given(problems, st.data())
def test_nothing_outscores_the_right_solution(problem, data):
    """Its closest rivals are one character away from it."""
    right = sums.solve(problem)
    place = data.draw(st.integers(0, len(right) - 1))
    replacement = data.draw(st.sampled_from(["", *"01234+="]).filter(lambda text: text != right[place]))
    rivals = [right[:place] + replacement + right[place + 1 :], right.rpartition("\n")[0], f"{right}\n{right}"]
    best, *others = sums.StepChecker().rank(problem, [right, *rivals]).scores
    assert max(others) < best == 1


@given(problems, st.integers(0, 99))
def test_an_answer_is_right_exactly_when_no_step_is_wrong(problem, seed):
    [labelled] = sums.labelled_solutions(SumsConfig(), [problem], np.random.default_rng(seed))
    [solution] = labelled.solutions
    assert check_answer(solution.text, sums.gold(problem)) == solution.correct == (solution.first_error == -1)


def test_a_run_fits_its_verifier_and_counts_the_solutions_that_took(tmp_path):
    flags = (
        "--sums.updates 20 --sums.fit-solutions 16 --steps 1 --groups 2 --group-size 4 --eval-limit 2 --new-tokens 9"
    )
    main(f"train sums {flags} --out {tmp_path}".split())
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["fit_steps"], record["verifier"]["fitted_on"], record["usage"]["comparisons"]) == (2, 16, 8)
