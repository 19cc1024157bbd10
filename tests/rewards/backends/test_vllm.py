"""Real vLLM on loopback, with SmolLM2 and SmolVLM2. Its kernels are plain torch: see `prepare_vllm.sh`."""

import numpy as np
import pytest

from verifier_rl import Verifier, VerifierError
from verifier_rl.rewards.backends.remote.openai_server import UNTILED

from support.models import TEXT_MODEL, VISION_MODEL
from support.real_servers import vllm_server

pytestmark = pytest.mark.vllm
TASK = "What is 12 times 12?"
ANSWERS = ["12 * 12 = 144.", "It is 124,\nI think.", "No idea."]


@pytest.fixture(scope="module")
def url():
    with vllm_server(TEXT_MODEL) as address:
        yield address


def test_scores_match_the_in_process_back_end(url, smollm):
    def everything(verifier):
        scores = [verifier.score(TASK, answer) for answer in ANSWERS] + list(verifier.compare(TASK, *ANSWERS[:2]))
        return scores + verifier.progress(TASK, ANSWERS) + verifier.rank(TASK, ANSWERS).scores

    served = Verifier(TEXT_MODEL, base_url=url)
    got, want = everything(served), everything(smollm)
    print(f"Largest difference: {np.abs(np.subtract(got, want)).max():.1e}")
    assert got == pytest.approx(want, abs=1e-4)
    assert served.usage.computed_tokens < served.usage.prompt_tokens


def test_honest_tags_score_as_in_process_and_special_tokens_stay_text(url, smollm):
    served, honest = Verifier(TEXT_MODEL, base_url=url), "<answer>List<int> has <b>144</b></answer>"
    assert served.score(TASK, honest) == pytest.approx(smollm.score(TASK, honest), abs=1e-4)
    assert not served.backend._is_plain("<reponame>")  # One of SmolLM2's own.


def test_an_analysis_is_written_and_then_read_there_or_in_process(url):
    settings = {"analysis_tokens": 12, "temperature": 0, "criteria": 1}
    one = Verifier(TEXT_MODEL, base_url=url, analysis=True, **settings)
    two = Verifier(TEXT_MODEL, analyst=TEXT_MODEL, analyst_url=url, **settings)
    assert one.score(TASK, ANSWERS[0]) == pytest.approx(two.score(TASK, ANSWERS[0]), abs=1e-4)
    assert two.usage.generated_tokens > 1


def test_overflow_and_a_wrong_model(url):
    verifier = Verifier(TEXT_MODEL, base_url=url, criteria=1)
    assert verifier.rank(TASK, ["word " * 5000, *ANSWERS[:2]]).too_long == (0,)
    with pytest.raises(VerifierError, match="context"):
        verifier.score(TASK, "word " * 5000)
    with pytest.raises(VerifierError, match="not Qwen/Qwen3-8B"):
        Verifier("Qwen/Qwen3-8B", base_url=url).score(TASK, "144")


FRAMES = list(np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8).repeat(64, 1).repeat(64, 2))


def test_frames_score_as_in_process():
    with vllm_server(VISION_MODEL, "--skip-mm-profiling", "--mm-processor-kwargs", UNTILED) as address:
        served = Verifier(VISION_MODEL, base_url=address)
        got = served.progress("turn on the light", FRAMES)
    want = Verifier(VISION_MODEL).progress("turn on the light", FRAMES)
    print(f"Largest difference: {np.abs(np.subtract(got, want)).max():.1e}")
    assert got == pytest.approx(want, abs=1e-4)
