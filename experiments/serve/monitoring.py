"""The page, the health check and the Prometheus metrics."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from verifier_rl.experiments.serve.history import History
from verifier_rl.rewards.backends.base import Usage

_FILES = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class Metrics(Collector):
    """Requests by route, and the verifier's `Usage`."""

    def __init__(self, usage: Usage) -> None:
        self._usage, self.registry = usage, CollectorRegistry()
        self._requests = Counter("verifier_requests", "Requests", ["route", "status"], registry=self.registry)
        self._seconds = Histogram("verifier_request_seconds", "Time to answer", ["route"], registry=self.registry)
        self.registry.register(self)

    def count(self, route: str, status: int, seconds: float) -> None:
        """Count one finished request."""
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def collect(self) -> Iterator[CounterMetricFamily]:
        """The verifier's work so far."""
        for name, value in asdict(self._usage).items():
            yield CounterMetricFamily(f"verifier_usage_{name}", f"Usage.{name}", value)


def page_routes(history: History, metrics: Metrics) -> APIRouter:
    """They run on the event loop, so they answer while every thread waits for the model."""
    routes = APIRouter()

    def add_file(path: str, name: str, kind: str) -> None:
        data = files("verifier_rl.experiments.serve").joinpath(name).read_bytes()

        @routes.get(path, include_in_schema=False)
        async def file() -> Response:
            return Response(data, media_type=kind, headers=_HEADERS)

    for path, (name, kind) in _FILES.items():
        add_file(path, name, kind)

    @routes.get("/health")
    async def health() -> dict[str, str]:
        """The server is up, with its verifier loaded. It needs no token."""
        return {"status": "ok"}

    @routes.get("/metrics")
    async def prometheus() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/rounds")
    async def rounds(after: int = 0) -> list[dict[str, Any]]:
        """The proxy's rounds since the one with this number."""
        return history.after(after)

    return routes
