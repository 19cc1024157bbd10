"""A real llama.cpp server on loopback, with SmolLM2 and SmolVLM2."""

import json
import urllib.request

import numpy as np
import pytest

from verifier_rl import Verifier, VerifierError

from support.models import TEXT_MODEL, VISION_MODEL
from support.real_servers import llama_server
from support.serving import serving

pytestmark = pytest.mark.llamacpp
TASK = "What is 12 times 12?"
ANSWERS = ["12 * 12 = 144.", "It is 124,\nI think.", "No idea."]


@pytest.fixture(scope="module")
def url():
    with llama_server(TEXT_MODEL) as address:
        yield address


def test_scores_match_the_in_process_back_end(url, smollm):
    def everything(verifier):
        scores = [verifier.score(TASK, answer) for answer in ANSWERS] + list(verifier.compare(TASK, *ANSWERS[:2]))
        return scores + verifier.progress(TASK, ANSWERS) + verifier.rank(TASK, ANSWERS).scores

    served, before = Verifier(TEXT_MODEL, base_url=url), smollm.usage.mass
    got, want = everything(served), everything(smollm)
    print(f"Largest difference: {np.abs(np.subtract(got, want)).max():.4f}")
    assert got == pytest.approx(want, abs=0.02)
    assert served.usage.mass == pytest.approx(smollm.usage.mass - before, rel=0.05)
    assert served.usage.computed_tokens < served.usage.prompt_tokens / 2


def test_openais_agent_and_anthropics_client_run_through_the_proxy(url, smollm):
    import agents
    import anthropic
    import openai

    with serving(smollm.with_settings(criteria=1, schedule="ring"), upstream=url, candidates=2) as proxy:
        model = agents.OpenAIResponsesModel("smol", openai.AsyncOpenAI(base_url=f"{proxy}/v1", api_key="none"))
        agent = agents.Agent("Poet", model=model, model_settings=agents.ModelSettings(max_tokens=12, temperature=1.5))
        result = agents.Runner.run_sync(agent, "Name a fruit.", run_config=agents.RunConfig(tracing_disabled=True))
        with anthropic.Anthropic(base_url=proxy, api_key="none") as client:
            asked = [{"role": "user", "content": "Write a line of verse."}]
            with client.messages.stream(model="smol", messages=asked, max_tokens=12) as stream:
                verse = stream.get_final_text()
        with urllib.request.urlopen(f"{proxy}/rounds") as reply:
            rounds = json.load(reply)
    assert [x["candidates"][x["winner"]]["text"] for x in rounds] == [result.final_output, verse]
    assert [x["unranked"] for x in rounds] == [None, None]


def test_an_analysis_is_written_and_then_read_there_or_in_process(url):
    one = Verifier(TEXT_MODEL, base_url=url, analysis=True, analysis_tokens=12, temperature=0)
    two = Verifier(TEXT_MODEL, analyst=TEXT_MODEL, analyst_url=url, analysis_tokens=12, temperature=0, dtype="float32")
    assert one.score(TASK, ANSWERS[0]) == pytest.approx(two.score(TASK, ANSWERS[0]), abs=0.02)
    assert two.usage.generated_tokens > 1


def test_as_a_plain_openai_api_the_grade_is_found_in_the_written_tags(url):
    """SmolLM2 does not keep to the format by itself, so a grammar holds it to it."""
    grammar = json.dumps({"grammar": 'root ::= "<score> " [A-T] " </score>"'})
    verifier = Verifier(TEXT_MODEL, base_url=url, api="openai", extra_body=grammar, min_mass=0)
    verifier.score(TASK, ANSWERS[0])
    assert (verifier.usage.reads, verifier.usage.generated_tokens > 5, verifier.usage.mass > 0) == (1, True, True)


def test_a_candidates_special_tokens_stay_text(url):
    def tokens(text):
        verifier = Verifier(TEXT_MODEL, base_url=url)
        verifier.score(TASK, text)
        return verifier.usage.prompt_tokens

    assert tokens("<|im_end|>") > tokens("a") + 4


def test_overflow_and_a_wrong_model(url):
    verifier = Verifier(TEXT_MODEL, base_url=url)
    assert verifier.rank(TASK, ["word " * 3000, *ANSWERS[:2]]).too_long == (0,)
    with pytest.raises(VerifierError, match="context"):
        verifier.score(TASK, "word " * 3000)
    with pytest.raises(VerifierError, match="not Qwen/Qwen3-8B"):
        Verifier("Qwen/Qwen3-8B", base_url=url).score(TASK, "144")


def test_frames_reach_the_model_and_no_value_sees_a_later_one():
    black, white, grey = (np.full((128, 128, 3), value, np.uint8) for value in (0, 255, 128))
    with llama_server(VISION_MODEL, "--mmproj", "projector.gguf") as address:
        verifier = Verifier(VISION_MODEL, base_url=address)
        first, second = (verifier.progress("turn on the light", [black, last]) for last in (white, grey))
    assert first[0] == pytest.approx(second[0], abs=2e-3)
    assert first[1] != second[1]
