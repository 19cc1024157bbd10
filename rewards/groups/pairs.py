"""Write ranked solutions as chosen and rejected pairs."""

import json
from collections.abc import Sequence
from pathlib import Path

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.groups.preference import tampers
from verifier_rl.rewards.scoring.ranking import Ranking
from verifier_rl.rewards.storage import replacing


def write_pairs(path: Path, problems: Sequence[Problem], rankings: Sequence[Ranking | VerifierError]) -> None:
    """A line for each problem whose best and worst scores differ by more than noise, as chat messages."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        for problem, ranking in zip(problems, rankings, strict=True):
            if isinstance(ranking, VerifierError):
                continue
            read = sorted(
                (score, solution.text)
                for index, (score, solution) in enumerate(zip(ranking.scores, problem.solutions, strict=True))
                if index not in ranking.too_long and not tampers(solution.text, problem.task)
            )
            if read and read[-1][0] - read[0][0] >= GroupRewardConfig.min_spread:
                turns = {
                    "prompt": ("user", problem.task),
                    "chosen": ("assistant", read[-1][1]),
                    "rejected": ("assistant", read[0][1]),
                }
                row = {name: [{"role": role, "content": text}] for name, (role, text) in turns.items()}
                file.write(json.dumps(row) + "\n")
