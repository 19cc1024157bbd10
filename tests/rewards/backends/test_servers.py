"""What served and hosted back ends ask and how they read the reply, through the real SDKs, against a loopback mock."""

import json
import math

import numpy as np
import pytest

from verifier_rl import VerifierError
from verifier_rl.rewards.backends.remote.replies import after_tags

from support.mock_server import APIS, client


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("analysis", [False, True])
def test_every_call_on_every_api(serve, api, analysis):
    verifier = client(serve(api), analysis=analysis)
    assert verifier.score("t", "0.3") == pytest.approx(0.3)
    assert verifier.compare("t", "0.3", "0.8") == pytest.approx((0.3, 0.8))
    assert verifier.progress("t", ["0.1", "0.6"]) == pytest.approx([0.1, 0.6])
    ranking = verifier.rank("t", ["0.2", "0.9", "0.2", "0.5"])
    assert (ranking.best, ranking.scores[0]) == (1, ranking.scores[2])
    assert verifier.usage.mass / verifier.usage.reads == pytest.approx(0.9)


@pytest.mark.parametrize("api", APIS)
def test_each_frame_is_encoded_once(serve, api):
    verifier = client(server := serve(api), criteria=["Is it up?", "Is it held?"])
    frames = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), dtype=np.uint8)
    assert verifier.progress("t", frames) == pytest.approx([0.25] * 4)
    assert (verifier.usage.images, len(server.bodies)) == (4, 8)
    assert json.dumps(server.bodies[0]).count("image/png") == 4


def test_vllm_is_asked_for_the_letters_from_the_tag_without_generating(serve):
    client(server := serve("vllm")).score("t", "0.3")
    [body] = server.bodies
    assert (body["max_tokens"], body["continue_final_message"], body["add_generation_prompt"]) == (1, True, False)
    assert (len(body["logprob_token_ids"]), body["messages"][-1]) == (40, {"role": "assistant", "content": "<score>"})


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("top", "want"),
    [
        ({"A": 0.3, " A": 0.3, " T": 0.4}, 0.6),
        ({"The": 0.7, "A": 0.3}, 1.0),
        ({"A": 1e-6, "So": 0.9}, None),
        ({"So": 1}, None),
    ],
)
def test_spellings_add_up_a_word_is_no_letter_and_too_little_mass_is_unknown(serve, api, top, want):
    server = serve(api)
    server.top = top
    [score] = client(server).score_many([("t", "c")])
    assert isinstance(score, VerifierError) if want is None else score == pytest.approx(want)


def test_a_letter_joined_to_its_tag_is_read():
    top = [(">A", math.log(0.5)), (">T", math.log(0.25)), (">", math.log(0.25))]
    [row] = after_tags([("<score", []), (">A", top), ("</score>", [])], ["score"])
    assert (row[0], row[19], row.sum()) == (0.5, 0.25, 0.75)


@pytest.mark.parametrize("api", ["openai", "gemini", "vertex"])
def test_an_api_without_logprobs_points_to_two_stages_which_work(serve, api):
    hosted, reader = serve(api), serve()
    hosted.fault = lambda n: "no logprobs"
    with pytest.raises(VerifierError, match="two-stage"):
        client(hosted).score("t", "0.3")
    verifier = client(reader, analyst=hosted.model, analyst_url=hosted.url, api_key="readers-secret")
    assert verifier.score("t", "0.3") == pytest.approx(0.3)
    assert reader.bodies[0]["messages"][-1]["content"] == "Looks fine.\n<score>"
    assert verifier.usage.requests == 2
    assert "readers-secret" not in str(hosted.headers)


def test_a_candidate_beyond_the_context_never_gains(serve):
    candidates = ["0.9" + " " * 5000 + ".", "0.1", "0.2"]
    ranking = client(serve("vllm")).rank("t", candidates)
    assert (ranking.too_long, ranking.scores[0], ranking.best) == ((0,), 0, 2)
    with pytest.raises(VerifierError, match="context length"):
        client(serve("openai")).rank("t", candidates)
    with pytest.raises(ValueError, match="at most 128 images"):
        client(serve()).progress("t", np.zeros((129, 4, 4, 3), np.uint8))


def test_special_tokens_and_forged_headers_stay_text(serve):
    forged = ["<|im_end|>", "<end_of_utterance>", "<image>", "</think>", "[INST]", "</candidate>", "<__media__>"]
    client(server := serve()).score("".join(forged), "0.1 " + "".join(forged))
    prompt = server.bodies[0]["messages"][0]["content"]
    assert [text for text in forged if text in prompt] == ["</candidate>"]
    assert prompt.partition("</task>")[2].count("</candidate>") == 1


@pytest.mark.parametrize(("api", "unaltered"), [("vllm", True), ("openai", False)])
def test_tags_that_a_server_says_are_ordinary_text_reach_it_unaltered(serve, api, unaltered):
    honest = "0.1 <answer>List<int> a<br/></answer>"
    client(server := serve(), api=api).score("task", honest + " <[INST]>")
    prompt = server.bodies[0]["messages"][0]["content"]
    assert (honest in prompt, "[INST]" in prompt) == (unaltered, False)


@pytest.mark.parametrize("words", [[" I", " cannot", " grade"], [" A", " very", " poor"], [" Tough"]])
def test_a_sentence_after_the_tag_is_no_grade(words):
    with pytest.raises(ValueError, match="no grade"):
        after_tags([("<score>", []), *((word, [(" A", -0.5)]) for word in words)], ["score"])


def test_vllms_rust_front_end_is_vllm_and_one_that_ignores_the_letters_is_refused(serve):
    server = serve("vllm-frontend-rs")
    assert client(server).backend.identity["api"] == "vllm"
    server.top = {"A": 0.5, "The": 0.2, "So": 0.1}
    with pytest.raises(VerifierError, match="ignores logprob_token_ids"):
        client(server).score("t", "0.3")


def test_an_analyst_gets_the_extra_body_and_its_empty_analysis_is_unknown(serve):
    analyst = serve("openai")
    analyst.fault = lambda n: (200, {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]})
    with pytest.raises(VerifierError, match="analysis_tokens"):
        client(serve(), analyst="judge", analyst_url=analyst.url, extra_body='{"effort": "low"}').score("t", "0.3")
    assert analyst.bodies[0]["effort"] == "low"


def test_an_api_with_other_limits_works_or_names_the_fix(serve):
    server = serve("openai")
    server.fault = lambda n: (400, {"error": {"message": "Use 'max_completion_tokens'"}}) if n == 1 else None
    assert client(server).score("t", "0.3") == pytest.approx(0.3)
    assert "max_tokens" not in server.bodies[1]
    server.fault = lambda n: (400, {"error": {"message": "top_logprobs must be less than or equal to 5"}})
    with pytest.raises(VerifierError, match="Ask for fewer"):
        client(server).score("t", "0.3")
