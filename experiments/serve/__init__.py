"""One verifier for many trainers, and a best-of-N proxy for agents."""

import ipaddress
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata

from verifier_rl.configs.serve import ServeConfig
from verifier_rl.rewards.errors import needs_extra

with needs_extra("serve"):
    import anyio.to_thread
    import uvicorn
    from fastapi import FastAPI

    from verifier_rl.experiments.serve.errors import add_error_replies
    from verifier_rl.experiments.serve.guard import Guard
    from verifier_rl.experiments.serve.history import History
    from verifier_rl.experiments.serve.monitoring import Metrics, page_routes
    from verifier_rl.experiments.serve.proxy import Proxy
    from verifier_rl.experiments.serve.rewards import reward_routes

from verifier_rl.experiments.serve.batching import for_many_threads
from verifier_rl.experiments.serve.judge import Judge
from verifier_rl.rewards.verifier import Verifier


def create_app(verifier: Verifier, config: ServeConfig = ServeConfig()) -> FastAPI:
    """The server, as an ASGI app."""
    token, verifier = check_address(config), for_many_threads(verifier)
    history = History(config.history)
    proxy = Proxy(config, Judge(verifier), history) if config.upstream else None

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Each request waits for its batch on a thread.
        anyio.to_thread.current_default_thread_limiter().total_tokens = config.max_requests
        yield
        if proxy is not None:
            await proxy.close()

    # FastAPI's own pages would load scripts from another host.
    app = FastAPI(
        title="verifier-rl", version=metadata.version("verifier-rl"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    metrics = Metrics(verifier.usage)
    for routes in (reward_routes(verifier), page_routes(history, metrics), *([proxy.routes()] if proxy else [])):
        app.include_router(routes)
    add_error_replies(app)
    app.add_middleware(Guard, config=config, token=token, metrics=metrics)
    return app


def check_address(config: ServeConfig) -> str | None:
    """The token, if there is one. Without one, any address but loopback is refused."""
    token = os.environ.get(config.token_variable, "").strip() or None
    try:
        local = config.host == "localhost" or ipaddress.ip_address(config.host).is_loopback
    except ValueError:
        local = False
    if token is None and not local:
        raise ValueError(
            f"Listening on {config.host} needs a token. Set {config.token_variable} to a long random text."
        )
    return token


def serve(verifier: Verifier, config: ServeConfig = ServeConfig()) -> None:
    """Serve until interrupted. Requests are not logged, since a query string may hold a key."""
    uvicorn.run(create_app(verifier, config), host=config.host, port=config.port, access_log=False)
