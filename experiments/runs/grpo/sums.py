"""Running sums: a multi-step task that a tiny model can learn on a CPU, and its exact step checker.

The problem `342` is solved by `3+4=2`, `2+2=4`, `\\boxed{24}`: add the digits one by one, modulo 5, and give all the
results. One wrong step makes the answer wrong.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np

from verifier_rl.configs.grpo import SumsConfig
from verifier_rl.rewards.answers.extraction import final_answer
from verifier_rl.rewards.data.solutions import Problem, Solution, split_steps
from verifier_rl.rewards.scoring.ranking import Ranking

MODULUS = 5


def draw_problems(count: int, steps: int, rng: np.random.Generator) -> list[str]:
    """Draw `count` random problems of `steps` sums each."""
    return ["".join(map(str, digits)) for digits in rng.integers(MODULUS, size=(count, steps + 1))]


def solve(problem: str, add: Callable[[int, int], int] = lambda a, b: a + b) -> str:
    """Write the solution, a sum to a line, with each result taken from `add`."""
    total, lines = int(problem[0]), []
    for digit in problem[1:]:
        result = add(total, int(digit)) % MODULUS
        lines.append(f"{total}+{digit}={result}")
        total = result
    return "\n".join([*lines, _box(lines)])


def gold(problem: str) -> str | None:
    """The right answer, without its box."""
    return final_answer(solve(problem))


def check_steps(problem: str, text: str) -> list[bool]:
    """Whether each line follows from those before it, right or wrong. A missing or extra line is wrong."""
    lines = split_steps(text)
    totals = [problem[0], *(line[-1:] for line in lines)]
    wanted = [
        solve(total + digit).partition("\n")[0] if total.isdecimal() else None
        for total, digit in zip(totals, problem[1:], strict=False)
    ]
    sum_count = len(problem) - 1
    wanted += [None] * (sum_count - len(wanted))
    wanted.append(_box(lines[:sum_count]))
    return [line is not None and line == right for line, right in zip_longest(lines, wanted)]


class SloppySolver:
    """A solver with bad habits: for each sum it has one wrong result, which it gives at a rate of its own."""

    def __init__(self, config: SumsConfig, rng: np.random.Generator) -> None:
        habits, shape = np.random.default_rng(config.seed + 2), (MODULUS, MODULUS)
        self._slips, self._rates = habits.integers(1, MODULUS, shape), habits.uniform(*config.error_rates, shape)
        self._rng = rng

    def solve(self, problem: str, sloppiness: float = 1.0, stray: float = 0.0) -> str:
        """Write a solution. `sloppiness` scales its rates, and `stray` is the rate of errors that follow no habit."""

        def add(a: int, b: int) -> int:
            if stray and self._rng.random() < stray:
                return a + b + int(self._rng.integers(1, MODULUS))
            if self._rng.random() < sloppiness * self._rates[a, b]:
                return a + b + int(self._slips[a, b])
            return a + b

        return solve(problem, add)


def labelled_solutions(config: SumsConfig, problems: Sequence[str], rng: np.random.Generator) -> list[Problem]:
    """Solutions with fewer and more varied errors than the policy's, each with its first wrong step.

    The policy's own would not do. They go wrong so early that late steps get no label, and always in the same ways,
    so that a policy learns other wrong sums which the verifier lets through.
    """
    solver, labelled = SloppySolver(config, rng), []
    for problem in problems:
        text = solver.solve(problem, sloppiness=0.3, stray=0.1)
        right = check_steps(problem, text)
        solution = Solution(text, all(right), tuple(split_steps(text)), -1 if all(right) else right.index(False))
        labelled.append(Problem(problem, (solution,)))
    return labelled


class StepChecker:
    """An oracle, which scores a solution by its share of right steps."""

    def rank(self, task: str, candidates: Sequence[str]) -> Ranking:
        """Score each candidate by its share of right steps."""
        return Ranking([float(np.mean(check_steps(task, text))) for text in candidates], 0)


def _box(lines: Sequence[str]) -> str:
    return f"\\boxed{{{''.join(line[-1:] for line in lines)}}}"
