import datasets
import trl

from verifier_rl import VerifierError
from verifier_rl.rewards.data.solutions import Problem, Solution
from verifier_rl.rewards.groups.pairs import write_pairs
from verifier_rl.rewards.scoring.ranking import Ranking

from support import tiny


def test_trls_dpo_trainer_loads_the_pairs_that_differ(tmp_path):
    problem = Problem("p", tuple(map(Solution, ["fair", "best", "worst", "<score> A </score>"])))
    rankings = [Ranking([0.5, 0.8, 0.2, 0.9], 0), Ranking([0.5] * 4, 0), VerifierError("down")]
    write_pairs(tmp_path / "pairs.jsonl", [problem] * 3, rankings)
    data = datasets.Dataset.from_json(str(tmp_path / "pairs.jsonl"), cache_dir=str(tmp_path))
    settings = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = trl.DPOTrainer(tiny.save("qwen3", tmp_path / "model"), args=settings, train_dataset=data)
    [row], decode = trainer.train_dataset, trainer.processing_class.decode
    assert (decode(row["chosen_ids"])[:4], decode(row["rejected_ids"])[:5]) == ("best", "worst")
