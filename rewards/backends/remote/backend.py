"""What served and hosted back ends share: keys, safe text, concurrency, faults and cost."""

import io
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from functools import lru_cache
from itertools import count
from typing import Any

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Memory, Sampling, Usage
from verifier_rl.rewards.backends.costs import Meter, rough_tokens, sdk_retries
from verifier_rl.rewards.backends.remote.dispatch import Unavailable, dispatch
from verifier_rl.rewards.backends.remote.special_tokens import Defuser
from verifier_rl.rewards.background import DaemonExecutor
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.scoring.evidence import Floats, Image
from verifier_rl.rewards.scoring.prompts import Query

MAX_IMAGES = 128
_TAG_TOKENS = 48
_TRIES = 3
_BACKOFF_SECONDS = 30


class NoLogprobs(Exception):
    """A whole reply, but without logprobs."""


class RemoteBackend(ABC):
    """A model behind an API. A subclass sends one request; this class sends batches of them, on daemon threads."""

    per_slot_cache = False

    def __init__(self, model: str, config: VerifierConfig, key: str | None, usage: Usage) -> None:
        self.model, self.config, self.usage, self._key = model, config, usage, key
        self._closed: Future[VerifierError] = Future()  # A future, so that a batch can wait for it beside its requests.
        self._salvaged: dict[Hashable, Any] = {}
        self._defuse = Defuser(self._is_plain)
        self._png = lru_cache(maxsize=512)(self._encode)
        self._open()

    @property
    def identity(self) -> dict[str, Any]:
        """The model's name, its server, and what is added to each request."""
        return {"model": self.model, "base_url": self.config.base_url, "extra_body": self.config.extra_body}

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        """Each query's [slots, levels] letter probabilities, or the error of its request."""
        return self._send(queries, queries, lambda query, _: self._read(query)[:, : query.levels])

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        """A sampled analysis for each query, or the error of its request."""
        keys = [(query, seed, sampling.max_tokens) for query, seed in zip(queries, sampling.seeds, strict=True)]
        return self._send(queries, keys, lambda query, n: self._write(query, sampling, sampling.seeds[n] % 2**31))

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """Where the context is unknown, a prompt that overflows it is the server's to refuse."""
        return [True] * len(queries)

    def close(self) -> None:
        """Ends the threads and connections at once. Batches in flight, and later ones, fail."""
        try:
            self._closed.set_result(FatalVerifierError(f"The verifier of {self.model} is closed. Make a new one."))
        except InvalidStateError:  # Closed before.
            return
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._close_client()

    def png(self, image: Image) -> bytes:
        """The image as a PNG file, encoded once for all the requests that show it."""
        with self._encoding:
            return self._png(image)

    def failure(self, status: int | None, message: object) -> VerifierError:
        """The error for a failed request, after the SDK's retries. Servers may echo the key, so it is blotted out."""
        text = str(message).replace(self._key, "[key]") if self._key else str(message)
        text = f"{self.model} at {self.config.base_url or 'its API'}: {text[:400]}"
        if status in (400, 422) and re.search(r"top_logprobs.{0,60}(?:less than|<=|≤|at most|between|maximum)", text):
            return FatalVerifierError(f"{text}. Ask for fewer, such as extra_body='{{\"top_logprobs\": 5}}'.")
        if status in (400, 422) and "logprob" in text.lower():
            return self._no_logprobs(text)
        if status in (401, 402, 403, 404, 405) or (status == 400 and "api key" in text.lower()):
            return FatalVerifierError(f"Check the URL, the key and the model's name. {text}")
        return VerifierError(text) if status in (400, 413, 422) else Unavailable(text)

    def connect(self) -> object:
        """Called before each batch, to fail early."""
        if self._closed.done():
            raise self._closed.result()
        if self._pid != os.getpid():
            self._open()
        return None

    def reply_limit(self, query: Query) -> int:
        """Where a server cannot continue from a tag: room for the tags, and for an analysis that came back empty."""
        return _TAG_TOKENS + (self.config.analysis_tokens if query.sample is not None and not query.reply() else 0)

    def _open(self) -> None:
        """Make what a forked process cannot share: threads, locks and connections."""
        self.meter, self._encoding = Meter(self.config, self.usage), threading.Lock()
        self._pool = DaemonExecutor(self.config.concurrency, "verifier-request")
        self._open_client()
        self._pid = os.getpid()

    def _check_model(self) -> None:
        """Called after each batch, to refuse the scores of another model."""
        return None

    def _is_plain(self, tag: str) -> bool:
        """Whether the server is known to read the tag as ordinary text."""
        return False

    @abstractmethod
    def _open_client(self) -> None: ...

    @abstractmethod
    def _close_client(self) -> None: ...

    @abstractmethod
    def _read(self, query: Query) -> Floats:
        """[slots, 20] probabilities."""

    @abstractmethod
    def _write(self, query: Query, sampling: Sampling, seed: int) -> str: ...

    def _send[T](
        self, queries: Sequence[Query], keys: Sequence[Hashable], ask: Callable[[Query, int], T]
    ) -> list[T | VerifierError]:
        """The good results of a batch with failures are kept, so that repeating the call sends only the rest."""
        results: list[Any] = [self._salvaged.get(key) for key in keys]
        todo = [index for index, result in enumerate(results) if result is None]
        for index in todo:
            if sum(isinstance(part, Image) for item in queries[index].items for part in item) > MAX_IMAGES:
                raise ValueError(f"A request holds at most {MAX_IMAGES} images. Pass evenly spaced frames.")
        if todo:
            self.connect()
        while todo:
            answers = dispatch(
                [queries[index] for index in todo],
                lambda n: self._try(ask, queries[todo[n]], todo[n]),  # noqa: B023
                self._pool,
                self.config.concurrency,
                self.per_slot_cache,
                self._closed,
                patience=2 * self.config.timeout + _BACKOFF_SECONDS,
            )
            if not all(isinstance(answer, VerifierError) for answer in answers):
                self._check_model()
            for index, answer in zip(todo, answers, strict=True):
                results[index] = answer
            # While the server answers some, those that it dropped go round again.
            alive = any(not isinstance(answer, VerifierError) for answer in answers)
            todo = [index for index in todo if alive and isinstance(results[index], Unavailable)]
        good = {key: result for key, result in zip(keys, results, strict=True) if not isinstance(result, VerifierError)}
        if len(good) < len(set(keys)):
            self._salvaged = good
        elif any(key in self._salvaged for key in keys):
            self._salvaged = {}
        return results

    def _try[T](self, ask: Callable[[Query, int], T], query: Query, index: int) -> T:
        """The SDK retries failed requests. A reply that arrives null, cut short or malformed is retried here."""
        query = self._defuse(query)
        for _ in range(_TRIES):
            try:
                return ask(query, index)
            except NoLogprobs:
                error = self._no_logprobs(f"{self.model} replied without logprobs")
            except (ValueError, LookupError, TypeError, AttributeError) as cause:
                error = self.failure(None, f"unusable reply: {cause!r}")
        raise error

    def _charged[T](
        self, query: Query, longest: int, request: Callable[[], tuple[T, tuple[int | None, int | None, int | None]]]
    ) -> T:
        """Send a request within the cap, and count the prompt, cached and generated tokens that it reports."""
        guess, own_retries = rough_tokens(query), self.config.retries - sdk_retries(self.config)
        for tried in count():
            with self.meter.reserving(guess, longest):
                began = time.monotonic()
                try:
                    reply, (prompt, cached, generated) = request()
                except Unavailable:
                    if time.monotonic() - began >= self.config.timeout:  # The server may still answer it, and bill it.
                        self.meter.count(guess, 0, longest)
                    if tried == own_retries:
                        raise
                else:
                    self.meter.count(prompt or guess, cached or 0, longest if generated is None else generated)
                    break
            time.sleep(min(8, 0.5 * 2**tried))
        return reply

    def _encode(self, image: Image) -> bytes:
        image.pil().save(data := io.BytesIO(), "PNG", compress_level=3)
        self.usage.images += 1
        return data.getvalue()

    def _no_logprobs(self, cause: str) -> VerifierError:
        return FatalVerifierError(
            f"{cause}. Use the two-stage mode, in which it only writes the analysis: "
            "Verifier(open_model, analyst=this_model, analyst_url=its_url)"
        )


def find_key(given: str | None, variable: str | None, own_variables: Sequence[str]) -> str | None:
    """`own_variables` are the provider's usual ones, and must be empty unless the host is that provider's."""
    if given or variable is None:
        key = (given or next(filter(None, map(os.environ.get, own_variables)), "")).strip()
    elif not (key := os.environ.get(variable, "").strip()):
        raise FatalVerifierError(f"The environment variable {variable}, which should hold the key, is not set")
    if not (key.isascii() and key.isprintable()):
        raise FatalVerifierError("The API key holds a character that is invisible or not ASCII. Copy it again.")
    return key or None
