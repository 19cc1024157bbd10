"""Scores averaged over criteria and repeats, for many cases in one call to the back end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from verifier_rl.configs.rubrics import Rubric, load_rubric
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Backend, Memory, Sampling
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Content, Floats, digest, has_image
from verifier_rl.rewards.scoring.letters import read_scores
from verifier_rl.rewards.scoring.prompts import Kind, Query


@dataclass(frozen=True)
class Case:
    """One thing to judge: a candidate, a pair, or the steps so far."""

    kind: Kind
    task: Content
    items: tuple[Content, ...]


class Scorer:
    """Turns cases into queries for a back end, and its answers into scores. `rubric` None picks one for each case."""

    def __init__(self, backend: Backend, config: VerifierConfig, rubric: Rubric | None) -> None:
        self.backend, self.config, self._rubric = backend, config, rubric
        self._selected: dict[str, Rubric] = {}

    def score(
        self, cases: Sequence[Case], *, both_orders: bool = False, memory: Memory | None = None
    ) -> list[Floats | VerifierError]:
        """Each case's score per slot. A case is unknown if any of its reads is."""
        config = self.config
        repeats = config.repeats
        if both_orders and repeats % 2:
            repeats += 1  # Repeats alternate the slot order.
        plans = [self._plan(case, repeats) for case in cases]
        distinct = list(dict.fromkeys(query for plan in plans for query, _ in plan))
        answers = dict(zip(distinct, self._ask(distinct, memory), strict=True))
        self.backend.usage.comparisons += sum(case.kind == "compare" for case in cases)
        return [_mean([(answers[query], swapped) for query, swapped in plan]) for plan in plans]

    def fits(self, cases: Sequence[Case]) -> list[bool]:
        """Whether each case's longest prompt, and any analysis, fits the model's context."""
        longest = [max((query for query, _ in self._plan(case, 1)), key=lambda q: len(q.criterion)) for case in cases]
        return self.backend.fits(longest, self.config.analysis_tokens if self.config.analysis else 0)

    def _plan(self, case: Case, repeats: int) -> list[tuple[Query, bool]]:
        """The case's queries, each with whether its slots are swapped."""
        config, rubric = self.config, self._rubric_for(case)
        plan = []
        for repeat in range(repeats):
            swapped = case.kind == "compare" and repeat % 2 == 1
            items = case.items[::-1] if swapped else case.items
            sample = None
            if config.analysis:
                sample = repeat if config.temperature else 0  # Greedy analyses are all the same.
            for criterion in rubric.criteria.values():
                query = Query(case.kind, case.task, items, rubric.guidance, criterion, config.granularity, sample)
                plan.append((query, swapped))
        return plan

    def _rubric_for(self, case: Case) -> Rubric:
        name = "robot" if case.kind == "progress" and has_image(case.items[0]) else "general"
        if name not in self._selected:
            self._selected[name] = (self._rubric or load_rubric(name)).select(self.config.criteria)
        return self._selected[name]

    def _ask(self, queries: list[Query], memory: Memory | None) -> list[Floats | VerifierError]:
        config = self.config
        ready: Sequence[Query | VerifierError] = self._analyse(queries, memory) if config.analysis else queries
        readings = iter(self.backend.read([query for query in ready if isinstance(query, Query)], memory))
        answers: list[Floats | VerifierError] = []
        for query in ready:
            reading = query if isinstance(query, VerifierError) else next(readings)
            if not isinstance(reading, VerifierError):
                self.backend.usage.reads += len(reading)
                self.backend.usage.mass += float(np.nansum(reading))
                reading = read_scores(reading, config.min_mass, config.discrete)
            answers.append(reading)
        return answers

    def _analyse(self, queries: list[Query], memory: Memory | None) -> list[Query | VerifierError]:
        config = self.config
        seeds = [digest((f"{config.seed} {q.sample} {q.criterion}",), q.task, *q.items) for q in queries]
        texts = self.backend.write(queries, Sampling(config.analysis_tokens, config.temperature, seeds), memory)
        return [
            text if isinstance(text, VerifierError) else replace(query, analysis=text)
            for query, text in zip(queries, texts, strict=True)
        ]


def _mean(answers: list[tuple[Floats | VerifierError, bool]]) -> Floats | VerifierError:
    scores = []
    for answer, swapped in answers:
        if isinstance(answer, VerifierError):
            return answer
        scores.append(answer[::-1] if swapped else answer)
    # Sorted, so that slots with the same reads in another order get exactly the same mean.
    mean: Floats = np.sort(scores, axis=0).mean(axis=0)
    return mean
