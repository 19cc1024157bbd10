import pytest

from support.mock_server import MockServer


@pytest.fixture
def serve():
    servers = []
    yield lambda *args, **settings: servers.append(MockServer(*args, **settings)) or servers[-1]
    for server in servers:
        server.stop()
