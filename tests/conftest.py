import os
from pathlib import Path

import pytest
from hypothesis import settings

from verifier_rl import Verifier

from support.models import TEXT_MODEL, VISION_MODEL

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

SHARED = os.environ.get("VERIFIER_RL_TEST_DATA")
if SHARED:
    os.environ.setdefault("VERIFIER_RL_LIBERO_ASSETS", str(Path(SHARED, "libero-assets").resolve()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With the test data at hand, nothing has a reason to skip."""
    report = yield
    if SHARED and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"Skipped although VERIFIER_RL_TEST_DATA is set: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def data():
    if not SHARED:
        pytest.skip("VERIFIER_RL_TEST_DATA is not set")
    return Path(SHARED, "data").resolve()


@pytest.fixture(scope="session")
def libero_assets():
    if not os.environ.get("VERIFIER_RL_LIBERO_ASSETS"):
        pytest.skip("VERIFIER_RL_LIBERO_ASSETS is not set")


@pytest.fixture(scope="session")
def smollm():
    return Verifier(TEXT_MODEL, dtype="float32")


@pytest.fixture(scope="session")
def smolvlm():
    return Verifier(VISION_MODEL, dtype="float32")
