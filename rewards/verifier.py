"""The public face of the scoring core."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self, TypedDict, Unpack

from verifier_rl.configs.checks import check_choice
from verifier_rl.configs.rubrics import Rubric, load_rubric
from verifier_rl.configs.verifier import Api, Precision, Readout, Schedule, VerifierConfig
from verifier_rl.rewards.backends.base import Backend, Memory, Usage, close_backend
from verifier_rl.rewards.backends.costs import CountingBackend
from verifier_rl.rewards.backends.factory import (
    LOADING_SETTINGS,
    open_backend,
    unused_when_loaded,
    with_analyst_and_cache,
    without_analyst,
)
from verifier_rl.rewards.errors import VerifierError, unwrap
from verifier_rl.rewards.scoring.evidence import Content, Evidence, Frame, as_content, as_contents
from verifier_rl.rewards.scoring.ranking import Ranking, rank_groups
from verifier_rl.rewards.scoring.scorer import Case, Scorer

MAX_STEPS = 1024

Steps = Sequence[Evidence] | Frame

# A verifier that went to a worker process and came back finds its loaded model here.
_LOADED: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()


class SettingChanges(TypedDict, total=False):
    """The keywords of `Verifier.with_settings`. Each means what it does for `Verifier`."""

    model: str | os.PathLike[str] | Backend
    rubric: str | os.PathLike[str] | Rubric | None
    api_key: str | None
    criteria: int | str | Sequence[str] | None
    granularity: int
    repeats: int
    analysis: bool
    analysis_tokens: int
    temperature: float
    discrete: bool
    min_mass: float
    schedule: Schedule
    pivots: int
    readout: Readout
    image_size: int
    seed: int


class Verifier:
    """Scores text and images in [0, 1], from a model's distribution over the letters A (best) to T (worst).

    A call for one result raises `VerifierError` when it is unknown. A `*_many` call returns that error in the result's
    place. As a context manager, a verifier calls `close` at the end of the block.

    Args:
        model: A Hub id or a folder; with `base_url`, the name that the server knows; `vertex:NAME`; the URL of
            `verifier-rl serve`; or a back end that is already loaded, such as another verifier's `backend`.
        rubric: "general", "math", "robot", "code", a TOML file or a `Rubric`. None is "robot" for progress over frames,
            and "general" otherwise.
        api_key: The key for the model's server. It is kept only in memory, and never reaches the analyst or a pickle.
        criteria: How many of the rubric's criteria to ask, or their names, or questions of your own. None asks all.
        granularity: Levels on the scale, from 2 to 20. A is always the best.
        repeats: Reads to average. They differ in sampled analysis and slot order; identical ones are computed once.
        analysis: Whether the model writes an analysis before the score is read.
        analysis_tokens: The longest analysis.
        temperature: For sampling the analysis. Scores are always read at temperature 1.
        discrete: Whether to take the likeliest letter instead of the expectation, as a baseline judge does.
        min_mass: With less probability than this on the letters, a score is unknown.
        schedule: "pivots" for the Probabilistic Pivot Tournament, or "ring" for only its first N comparisons.
        pivots: Candidates that everyone meets in the tournament's second round.
        readout: "strengths", fitted with a term for slot bias, or "wins", the paper's mean win probability.
        image_size: Larger images shrink to this many pixels on their longer side.
        seed: For the tournament's ring and the sampled analysis.
        device: A torch device. "auto" takes a GPU when there is one.
        dtype: "auto" is bfloat16 on a GPU and float32 on a CPU. "fast" is also bfloat16 on a CPU that has instructions
            for it.
        compile: Whether to compile the decoder's layers with `torch.compile`, after a slow first call.
        batch_tokens: The memory budget: tokens in one forward pass. None is 8,192 on a GPU and 1,024 on a CPU.
        cache: A SQLite file that keeps every read, across runs and processes.
        base_url: An OpenAI-compatible API, such as http://localhost:8000/v1.
        api: Which server that is: "vllm", "sglang", "llamacpp" or "openai". "auto" asks it.
        key_variable: The environment variable that holds the key. Unlike `api_key`, it works in other processes.
        extra_body: A JSON object to add to each request to an OpenAI-compatible API.
        analyst: A second model, named as `model` is, that writes the analysis and needs no logprobs. It turns
            `analysis` on.
        analyst_url: The analyst's `base_url`.
        analyst_key_variable: The analyst's `key_variable`.
        concurrency: Requests in flight.
        timeout: Seconds for one try at a request.
        retries: Further tries at a request, with growing waits.
        prices: The price of a million tokens sent to a server, and of a million that it writes.
        max_cost: No request is sent that would take the cost past this. It needs `prices`.

    Attributes:
        config: The settings, as a `VerifierConfig`.
        rubric: The rubric with only the chosen criteria, or None where the evidence decides it.
        cameras: The cameras that a fitted verifier was fitted on, if its data named them.

    Example:
        ```python
        from verifier_rl import Verifier

        with Verifier("HuggingFaceTB/SmolLM2-135M-Instruct", rubric="math") as verifier:
            print(verifier.score("What is 12 × 12?", "144"))
            print(verifier.rank("What is 12 × 12?", ["144", "124", "122"]).best)
        ```
    """

    # What a verifier has when its pickle holds no value.
    _api_key: str | None = None
    _whole_rubric: Rubric | None = None
    cameras: tuple[str, ...] = ()

    def __init__(
        self,
        model: str | os.PathLike[str] | Backend,
        *,
        rubric: str | os.PathLike[str] | Rubric | None = VerifierConfig.rubric,
        api_key: str | None = None,
        criteria: int | str | Sequence[str] | None = VerifierConfig.criteria,
        granularity: int = VerifierConfig.granularity,
        repeats: int = VerifierConfig.repeats,
        analysis: bool = VerifierConfig.analysis,
        analysis_tokens: int = VerifierConfig.analysis_tokens,
        temperature: float = VerifierConfig.temperature,
        discrete: bool = VerifierConfig.discrete,
        min_mass: float = VerifierConfig.min_mass,
        schedule: Schedule = VerifierConfig.schedule,
        pivots: int = VerifierConfig.pivots,
        readout: Readout = VerifierConfig.readout,
        image_size: int = VerifierConfig.image_size,
        seed: int = VerifierConfig.seed,
        device: str = VerifierConfig.device,
        dtype: Precision = VerifierConfig.dtype,
        compile: bool = VerifierConfig.compile,
        batch_tokens: int | None = VerifierConfig.batch_tokens,
        cache: str | os.PathLike[str] | None = VerifierConfig.cache,
        base_url: str | None = VerifierConfig.base_url,
        api: Api = VerifierConfig.api,
        key_variable: str | None = VerifierConfig.key_variable,
        extra_body: str | None = VerifierConfig.extra_body,
        analyst: str | None = VerifierConfig.analyst,
        analyst_url: str | None = VerifierConfig.analyst_url,
        analyst_key_variable: str | None = VerifierConfig.analyst_key_variable,
        concurrency: int = VerifierConfig.concurrency,
        timeout: float = VerifierConfig.timeout,
        retries: int = VerifierConfig.retries,
        prices: tuple[float, float] = VerifierConfig.prices,
        max_cost: float | None = VerifierConfig.max_cost,
    ) -> None:
        self.config = VerifierConfig(
            model=_name_of(model),
            rubric=_name_of(rubric),
            criteria=criteria if isinstance(criteria, int | None) else _as_names(criteria),
            granularity=granularity,
            repeats=repeats,
            analysis=analysis,
            analysis_tokens=analysis_tokens,
            temperature=temperature,
            discrete=discrete,
            min_mass=min_mass,
            schedule=schedule,
            pivots=pivots,
            readout=readout,
            image_size=image_size,
            seed=seed,
            device=device,
            dtype=dtype,
            compile=compile,
            batch_tokens=batch_tokens,
            cache=None if cache is None else os.fspath(cache),
            base_url=base_url,
            api=api,
            key_variable=key_variable,
            extra_body=extra_body,
            analyst=analyst,
            analyst_url=analyst_url,
            analyst_key_variable=analyst_key_variable,
            concurrency=concurrency,
            timeout=timeout,
            retries=retries,
            prices=prices,
            max_cost=max_cost,
        )
        self._whole_rubric = load_rubric(os.fspath(rubric)) if isinstance(rubric, str | os.PathLike) else rubric
        self.rubric = None if self._whole_rubric is None else self._whole_rubric.select(self.config.criteria)
        if isinstance(model, str | os.PathLike):
            backend = open_backend(self.config, api_key)
        else:
            _check_loaded_model(model, self.config, api_key)
            backend = with_analyst_and_cache(model, self.config)
        self._api_key = api_key
        self._key = uuid.uuid4().hex
        self.backend = _LOADED[self._key] = backend
        if manifest := getattr(getattr(backend, "inner", backend), "manifest", None):
            self.cameras = tuple(manifest.cameras)

    @classmethod
    def from_config(cls, config: VerifierConfig, backend: Backend | None = None) -> Self:
        """Makes a verifier from its settings.

        Args:
            config: The settings.
            backend: A loaded model, such as another verifier's, to use in place of `config.model`. It keeps the device,
                server and spending cap that it was loaded with, and gains the cache and analyst of `config`.
        """
        if backend is not None:
            return cls._on_backend(backend, replace(config, model=None), config.rubric)
        if config.model is None:
            raise ValueError("The verifier's settings name no model")
        return cls(**asdict(config))

    def with_settings(self, **changes: Unpack[SettingChanges]) -> Verifier:
        """Returns a verifier that differs in these settings, such as `granularity` or `analysis`.

        It shares this one's loaded model and `usage`, unless `model` is given. That model is loaded as this one was:
        on the same device, or from the same server with the same key. `analysis=False` also drops the analyst.

        Raises:
            ValueError: For a setting that is fixed when a model is loaded, such as `device` or `base_url`.
        """
        for name in changes:
            check_choice("setting", name, [*SettingChanges.__annotations__, *LOADING_SETTINGS])
        loads_model = _name_of(changes.get("model")) is not None
        fixed = LOADING_SETTINGS if loads_model else {*LOADING_SETTINGS, "api_key"}
        if refused := sorted(changes.keys() & fixed):
            raise ValueError(f"{', '.join(refused)} cannot change once the model is loaded. Make a new Verifier.")

        settings: dict[str, Any] = {**asdict(self.config), **changes}
        api_key = settings.pop("api_key", self._api_key)
        rubric = changes.get("rubric", self._whole_rubric or self.rubric)
        drops_analyst = self.config.analyst is not None and not settings["analysis"]
        if drops_analyst:
            settings.update(analyst=None, analyst_url=None, analyst_key_variable=None)
        settings.update(model=_name_of(settings["model"]), rubric=_name_of(settings["rubric"]))
        config = VerifierConfig(**settings)

        if "model" not in changes:
            backend = without_analyst(self.backend) if drops_analyst else self.backend
        elif isinstance(changes["model"], str | os.PathLike):
            backend = open_backend(config, api_key)
        else:  # How this one's model was loaded says nothing about another back end.
            backend, api_key = changes["model"], None
            config = replace(config, **{name: getattr(VerifierConfig, name) for name in unused_when_loaded(config)})
        other = Verifier._on_backend(backend, config, rubric)
        other._api_key = api_key
        return other

    @classmethod
    def _on_backend(
        cls, backend: Backend, config: VerifierConfig, rubric: str | os.PathLike[str] | Rubric | None
    ) -> Self:
        """A verifier that reports `config`, in which the loading settings only describe how `backend` was loaded."""
        left_out = {"model", "rubric", *unused_when_loaded(config)}
        settings = {name: value for name, value in asdict(config).items() if name not in left_out}
        verifier = cls(backend, rubric=rubric, **settings)
        verifier.config = config
        return verifier

    @cached_property
    def backend(self) -> Backend:
        """The loaded model, with its analyst and cache. An unpickled verifier finds or loads it on first use."""
        if (backend := _LOADED.get(self._key)) is None:
            backend = _LOADED[self._key] = open_backend(self.config)
        return backend

    @property
    def usage(self) -> Usage:
        """Running totals of reads, tokens, images, requests and cost."""
        return self.backend.usage

    def estimate(self, job: Callable[[Verifier], object]) -> Usage:
        """What `job(verifier)` would cost on a server with an empty cache. No model is asked."""
        counter = CountingBackend(self.config)
        config = replace(self.config, cache=None, analyst=None, analyst_url=None, analyst_key_variable=None)
        job(Verifier._on_backend(counter, config, self._whole_rubric or self.rubric))
        return counter.usage

    def close(self) -> None:
        """Ends the threads and connections to the model's and the analyst's servers, without waiting for replies.

        Calls in flight and later calls that need a server fail with `VerifierError`, also on the verifiers that share
        this one's model through `with_settings`. A model in this process is freed with its last verifier instead.
        """
        if "backend" in vars(self):  # An unpickled verifier must not load a model only to close it.
            close_backend(self.backend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
        """`score` for each (task, candidate), in one batch."""
        cases = [Case("score", self._content(task, "task"), (self._content(c, "candidate"),)) for task, c in pairs]
        return [value if isinstance(value, VerifierError) else value.item() for value in self._scorer.score(cases)]

    def compare_many(
        self, triples: Iterable[tuple[Evidence, Evidence, Evidence]], *, both_orders: bool = True
    ) -> list[tuple[float, float] | VerifierError]:
        """`compare` for each (task, a, b), in one batch. Without `both_orders`, one repeat shows only a, then b."""
        content = self._content
        cases = [Case("compare", content(task, "task"), (content(a, "a"), content(b, "b"))) for task, a, b in triples]
        pairs = self._scorer.score(cases, both_orders=both_orders)
        return [pair if isinstance(pair, VerifierError) else (pair.item(0), pair.item(1)) for pair in pairs]

    def rank_many(self, groups: Iterable[tuple[Evidence, Steps]]) -> list[Ranking | VerifierError]:
        """`rank` for each (task, candidates), with one batch for each round of all the tournaments."""
        return rank_groups(self._scorer, self._lists(groups, "candidates"))

    def progress_many(self, attempts: Iterable[tuple[Evidence, Steps]]) -> list[list[float] | VerifierError]:
        """`progress` for each (task, steps), in one batch."""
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
        """Everything but the loaded model and the API key, which never travel in a pickle."""
        return {name: value for name, value in vars(self).items() if name not in ("backend", "_scorer", "_api_key")}

    def __repr__(self) -> str:
        return f"Verifier({self.config.model!r})"


class Tracker:
    """Scores the progress of one attempt as it unfolds. Each update computes only the new step.

    `Verifier.tracker` makes one.

    Example:
        ```python
        tracker = verifier.tracker("What is 12 × 12?")
        for step in ["12 × 10 = 120", "12 × 2 = 24", "120 + 24 = 144"]:
            print(tracker.update(step))
        ```
    """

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


def _name_of(source: object) -> str | None:
    """What the settings say of a model or a rubric: its name or path, or None for an object."""
    return str(os.fspath(source)) if isinstance(source, str | os.PathLike) else None


def _as_names(criteria: str | Sequence[str]) -> tuple[str, ...]:
    return (criteria,) if isinstance(criteria, str) else tuple(criteria)


def _check_loaded_model(model: object, config: VerifierConfig, api_key: str | None) -> None:
    if not callable(getattr(model, "read", None)):
        raise TypeError(f"model must be a name, a folder or a back end, not {type(model).__name__}")
    unused = unused_when_loaded(config)
    if api_key is not None:
        unused.append("api_key")
    if unused:
        raise ValueError(f"{', '.join(unused)} cannot apply to a model that is already loaded. Pass the model's name.")


def _check_length(steps: Sequence[Content]) -> None:
    if len(steps) > MAX_STEPS:
        raise ValueError(f"An attempt holds at most {MAX_STEPS} steps, not {len(steps)}. Pass evenly spaced ones.")
