"""The public face of the scoring core."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields, replace
from functools import cached_property
from itertools import islice
from typing import Any

from verifier_rl.configs.checks import check_choice
from verifier_rl.configs.rubrics import Rubric, load_rubric
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Backend, Memory, Usage
from verifier_rl.rewards.backends.costs import CountingBackend
from verifier_rl.rewards.backends.factory import open_backend
from verifier_rl.rewards.errors import VerifierError, unwrap
from verifier_rl.rewards.scoring.evidence import Content, Evidence, Frame, as_content, as_contents
from verifier_rl.rewards.scoring.ranking import Ranking, rank_groups
from verifier_rl.rewards.scoring.scorer import Case, Scorer

MAX_STEPS = 1024
_LOADING_SETTINGS = {
    *(
        "device",
        "dtype",
        "compile",
        "batch_tokens",
        "cache",
        "base_url",
        "api",
        "key_variable",
        "extra_body",
        "concurrency",
    ),
    *("timeout", "retries", "prices", "max_cost", "analyst", "analyst_url", "analyst_key_variable"),
}

Steps = Sequence[Evidence] | Frame

# A verifier that went to a worker process and came back finds its loaded model here.
_LOADED: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()


class Verifier:
    """Scores in [0, 1] from a model's distribution over the letters A (best) to T (worst).

    `model` is a Hub id, a folder, or a back end. `settings` are the fields of `VerifierConfig`.
    `api_key` is kept only in memory; `key_variable` also works in other processes. A call for one result
    raises `VerifierError` when it is unknown; a `*_many` call returns that error in the result's place.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Backend,
        *,
        rubric: str | os.PathLike[str] | Rubric | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        for name in settings:
            check_choice("setting", name, [field.name for field in fields(VerifierConfig)])
        self.config = VerifierConfig(**settings)
        if isinstance(rubric, str | os.PathLike):
            self.config = replace(self.config, rubric=os.fspath(rubric))
            rubric = load_rubric(os.fspath(rubric))
        self.rubric = rubric and rubric.select(self.config.criteria)
        if isinstance(model, str | os.PathLike):
            self.config = replace(self.config, model=os.fspath(model))
            model = open_backend(self.config, api_key)
        self._key = uuid.uuid4().hex
        self.backend = _LOADED[self._key] = model

    @classmethod
    def from_config(cls, config: VerifierConfig, backend: Backend | None = None) -> Verifier:
        """With `backend`, such as another verifier's, nothing is loaded."""
        settings = asdict(config)
        model = settings.pop("model")
        if backend is None and model is None:
            raise ValueError("The verifier's settings name no model")
        return cls(backend or model, **settings)

    def with_settings(self, **settings: Any) -> Verifier:
        """The same loaded model, read with other settings such as `granularity` or `analysis`."""
        if fixed := sorted(settings.keys() & _LOADING_SETTINGS):
            raise ValueError(f"{', '.join(fixed)} cannot change once the model is loaded. Make a new Verifier.")
        inherited: dict[str, Any] = {"model": self.backend, "rubric": self.rubric}
        other = Verifier(**asdict(self.config) | inherited | settings)
        other.config = replace(other.config, model=self.config.model)
        return other

    @cached_property
    def backend(self) -> Backend:
        """Set on construction. Only an unpickled verifier gets here, on its first use."""
        if (backend := _LOADED.get(self._key)) is None:
            backend = _LOADED[self._key] = open_backend(self.config)
        return backend

    @property
    def usage(self) -> Usage:
        return self.backend.usage

    def estimate(self, job: Callable[[Verifier], object]) -> Usage:
        """What `job(verifier)` would cost on a server with an empty cache. No model is asked."""
        counter = CountingBackend(self.config)
        job(self.with_settings(model=counter))
        return counter.usage

    def score(self, task: Evidence, candidate: Evidence) -> float:
        """How good one candidate is."""
        return unwrap(self.score_many([(task, candidate)])[0])

    def compare(self, task: Evidence, a: Evidence, b: Evidence) -> tuple[float, float]:
        """The scores of two candidates shown together, averaged over both slot orders."""
        return unwrap(self.compare_many([(task, a, b)])[0])

    def rank(self, task: Evidence, candidates: Steps) -> Ranking:
        """Scores for a group of candidates, from a tournament of comparisons."""
        return unwrap(self.rank_many([(task, candidates)])[0])

    def progress(self, task: Evidence, steps: Steps) -> list[float]:
        """For each step, the score of the attempt up to and including it. No value sees a later step."""
        return unwrap(self.progress_many([(task, steps)])[0])

    def tracker(self, task: Evidence) -> Tracker:
        """The values of `progress`, one step at a time."""
        return Tracker(self._scorer, self._content(task, "task"))

    def score_many(self, pairs: Iterable[tuple[Evidence, Evidence]]) -> list[float | VerifierError]:
        cases = [Case("score", self._content(task, "task"), (self._content(c, "candidate"),)) for task, c in pairs]
        return [value if isinstance(value, VerifierError) else value.item() for value in self._scorer.score(cases)]

    def compare_many(
        self, triples: Iterable[tuple[Evidence, Evidence, Evidence]], *, both_orders: bool = True
    ) -> list[tuple[float, float] | VerifierError]:
        content = self._content
        cases = [Case("compare", content(task, "task"), (content(a, "a"), content(b, "b"))) for task, a, b in triples]
        pairs = self._scorer.score(cases, both_orders=both_orders)
        return [pair if isinstance(pair, VerifierError) else (pair.item(0), pair.item(1)) for pair in pairs]

    def rank_many(self, groups: Iterable[tuple[Evidence, Steps]]) -> list[Ranking | VerifierError]:
        return rank_groups(self._scorer, self._lists(groups, "candidates"))

    def progress_many(self, attempts: Iterable[tuple[Evidence, Steps]]) -> list[list[float] | VerifierError]:
        inputs = self._lists(attempts, "steps")
        for _, steps in inputs:
            _check_length(steps)
        cases = [Case("progress", task, tuple(steps[: end + 1])) for task, steps in inputs for end in range(len(steps))]
        values = iter(self._scorer.score(cases))
        curves: list[list[float] | VerifierError] = []
        for _, steps in inputs:
            curve = list(islice(values, len(steps)))
            errors = [value for value in curve if isinstance(value, VerifierError)]
            curves.append(errors[0] if errors else [unwrap(value).item() for value in curve])
        return curves

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.backend, self.config, self.rubric)

    def _content(self, value: Evidence, name: str) -> Content:
        return as_content(value, name, self.config.image_size)

    def _lists(self, inputs: Iterable[tuple[Evidence, Steps]], name: str) -> list[tuple[Content, list[Content]]]:
        size = self.config.image_size
        return [(self._content(task, "task"), as_contents(values, name, size)) for task, values in inputs]

    def __getstate__(self) -> dict[str, Any]:
        """Settings only: weights and keys never travel in a pickle."""
        return {"config": self.config, "rubric": self.rubric, "_key": self._key}

    def __repr__(self) -> str:
        return f"Verifier({self.config.model!r})"


class Tracker:
    """The progress of one attempt as it unfolds. Each update computes only the new step."""

    def __init__(self, scorer: Scorer, task: Content) -> None:
        self._scorer, self._task = scorer, task
        self._steps: tuple[Content, ...] = ()
        self._memory = Memory()

    def update(self, step: Evidence) -> float:
        """Add a step and score the attempt so far. If this raises, the step is not added."""
        steps = (*self._steps, as_content(step, "step", self._scorer.config.image_size))
        _check_length(steps)
        value = unwrap(self._scorer.score([Case("progress", self._task, steps)], memory=self._memory)[0])
        self._steps = steps
        return float(value[0])


def _check_length(steps: Sequence[Content]) -> None:
    if len(steps) > MAX_STEPS:
        raise ValueError(f"An attempt holds at most {MAX_STEPS} steps, not {len(steps)}. Pass evenly spaced ones.")
