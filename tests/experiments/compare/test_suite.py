import json

import numpy as np
import pytest

from verifier_rl.experiments.cli import main


def write_comparison(folder, speeds):
    """Each arm's success rises in a straight line, by its speed over the budget."""
    for arm, speed in speeds.items():
        curve = [{"step": step, "success": min(1, speed * step / 100)} for step in range(0, 101, 5)]
        (folder / arm / "seed-0").mkdir(parents=True)
        (folder / arm / "seed-0/run.json").write_text(
            json.dumps({"format_version": 1, "complete": True, "curve": curve})
        )
    plan = {"format_version": 1, "config": {"env": "metaworld", "targets": [0.5]}, "runs": {arm: [0] for arm in speeds}}
    (folder / "comparison.json").write_text(json.dumps(plan))


def test_means_are_geometric_leave_out_what_no_arm_learned_and_count_a_miss_as_zero(tmp_path, capsys):
    write_comparison(tmp_path / "easy", {"sparse": 1, "verifier": 2, "dense": 4, "frozen": 3})
    write_comparison(tmp_path / "hard", {"sparse": 0, "verifier": 4, "dense": 1, "frozen": 0})
    write_comparison(tmp_path / "hopeless", {"sparse": 0, "verifier": 0.1, "dense": 0, "frozen": 0})
    main(["report", str(tmp_path)])
    summary = json.loads((tmp_path / "summary.json").read_text())
    sparse, dense = summary["against"]["sparse"], summary["against"]["dense"]
    assert summary["unlearned"] == ["hopeless"]
    assert sparse["verifier"]["by_task"] == pytest.approx({"easy": 2, "hard": 8})
    assert (sparse["verifier"]["geometric_mean"], dense["verifier"]["geometric_mean"]) == pytest.approx((4, np.sqrt(2)))
    assert (sparse["frozen"]["geometric_mean"], sparse["frozen"]["geometric_mean_where_it_learned"]) == (
        0,
        pytest.approx(3),
    )
    assert "hopeless" in capsys.readouterr().out
    assert "hopeless" in (tmp_path / "report.html").read_text()
