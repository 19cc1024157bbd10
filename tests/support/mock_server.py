"""A loopback mock that speaks each API's format and fails on demand. Its grade is the last number shown."""

import json
import math
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from verifier_rl import Verifier
from verifier_rl.configs.verifier import LETTERS
from verifier_rl.rewards.scoring.letters import spread

APIS = ["vllm", "sglang", "llamacpp", "openai", "gemini", "vertex"]
TOKENS = [*LETTERS, *(f" {letter}" for letter in LETTERS)]


class MockServer(ThreadingHTTPServer):
    """`fault(n)` names what goes wrong with the n-th scoring request. `top` replaces the distribution."""

    request_queue_size = 256

    def __init__(self, api="vllm", port=0, delay=0.0, context=4096):
        super().__init__(("127.0.0.1", port), Handler)
        self.api, self.delay, self.context = api, delay, context
        self.fault, self.top, self.key, self.root = lambda n: None, None, None, "weights"
        self.names = ["judge"]
        self.bodies, self.headers, self.spans = [], [], []
        self.lock, self.busy, self.most_busy = threading.Lock(), 0, 0
        self.url = f"http://127.0.0.1:{self.server_port}" + "/v1" * (api not in ("gemini", "vertex"))
        self.owner = api
        self.model = f"{api}:gemini-2.5-flash" if api in ("gemini", "vertex") else "judge"
        self.down, self.stopped = False, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.down = True
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # Clients hang up on purpose.

    def alternatives(self, prompt, slot):
        if self.top is not None:
            return [(token, math.log(p)) for token, p in self.top.items()]
        tag = {"score_A": "candidate_A", "score_B": "candidate_B"}.get(slot, "(?:candidate|step)")
        numbers = re.findall(rf"<{tag}>\n([\d.]+)", prompt)
        levels = spread(np.array(float(numbers[-1]) if numbers else 0.25), 20)
        return [(f" {x}", math.log(0.9 * p)) for x, p in zip(LETTERS, levels, strict=True) if p] + [
            ("The", math.log(0.1))
        ]

    def positions(self, prompt, prefill):
        if slot := re.search(r"<(score\w*)>$", prefill):
            return [(" A", self.alternatives(prompt, slot[1]))]
        out = []
        for slot in re.findall(r"<(score\w*)> LETTER", prompt):
            out += [(f"<{slot}", [("x", 0.0)]), (">", [(">", 0.0)]), (" A", self.alternatives(prompt, slot))]
            out += [(f" </{slot}>", [("x", 0.0)])]
        return out

    def chat(self, body):
        first, last = body["messages"][0]["content"], body["messages"][-1]
        prompt = first if isinstance(first, str) else "".join(block.get("text", "") for block in first)
        if len(prompt) > self.context:
            return 400, {"error": {"message": "maximum context length exceeded"}}
        continued = last["role"] == "assistant" and body.get("continue_final_message")
        content = [
            {"token": token, "logprob": 0.0, "top_logprobs": [{"token": t, "logprob": p} for t, p in top]}
            for token, top in self.positions(prompt, last["content"] if continued else "")
        ]
        if body.get("post_sampling_probs"):
            [(token, top)] = self.positions(prompt, last["content"])
            biases = {TOKENS[index]: bias for index, bias in body["logit_bias"]}
            weights = {t: math.exp(p + biases.get(t, 0)) for t, p in top}
            weights["rest"] = 1 - sum(math.exp(p) for _, p in top)
            probabilities = [{"token": t, "prob": max(0, w) / sum(weights.values())} for t, w in weights.items()]
            content = [{"token": token, "top_probs": probabilities}]
        choice = {
            "message": {"content": "Looks fine."},
            "logprobs": {"content": content} if body.get("logprobs") else None,
        }
        usage = {"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 60}}
        return 200, {"choices": [choice], "usage": usage}

    def score(self, body):
        text = "".join(map(chr, body["query"] + body["items"][0]))
        found = {token: math.exp(p) for token, p in self.positions(text, text)[0][1]}
        return 200, {"scores": [[found.get(TOKENS[index], 0.0) for index in body["label_token_ids"]]]}

    def gemini(self, body):
        prompt = "".join(part.get("text", "") for part in body["contents"][0]["parts"])
        candidate = {"content": {"role": "model", "parts": [{"text": "Looks fine."}]}}
        if body["generationConfig"].get("responseLogprobs"):
            positions = self.positions(prompt, "")
            candidate["logprobsResult"] = {
                "chosenCandidates": [{"token": token} for token, _ in positions],
                "topCandidates": [
                    {"candidates": [{"token": t, "logProbability": p} for t, p in top]} for _, top in positions
                ],
            }
        return 200, {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 1}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        card = {
            "owned_by": self.server.owner,
            "root": self.server.root,
            "max_model_len": self.server.context,
        }
        if self.authorised():
            self.reply(
                *(
                    (200, {"data": [card | {"id": name} for name in self.server.names]})
                    if self.path == "/v1/models"
                    else (404, {})
                )
            )

    def do_POST(self):
        server, began = self.server, time.monotonic()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.down:
            self.close_connection = True
        elif not self.authorised():
            pass
        elif self.path == "/tokenize":
            text = body.get("prompt") or body.get("content") or "".join(x["content"] for x in body["messages"])
            pieces = re.sub("<image>|</think>", "\0", text)  # Its special tokens.
            self.reply(200, {"tokens": [TOKENS.index(text)] if text in TOKENS else list(map(ord, pieces))})
        else:
            routes = {"/v1/chat/completions": server.chat, "/v1/score": server.score}
            route = server.gemini if self.path.endswith("flash:generateContent") else routes.get(self.path)
            with server.lock:
                server.bodies.append(body)
                fault, server.busy = server.fault(len(server.bodies)), server.busy + 1
                server.most_busy = max(server.most_busy, server.busy)
            if fault == "hang":
                server.stopped.wait()
            time.sleep(1 if fault == "slow" else server.delay)
            with server.lock:
                server.busy -= 1
                server.spans.append((began, time.monotonic(), body))
            self.answer(*(route(body) if route and body.get("model", "judge") in server.names else (404, {})), fault)

    def answer(self, status, reply, fault):
        if isinstance(fault, int):
            self.reply(fault, {"error": {"message": "try later", "code": fault}}, **{"Retry-After": "0.01"})
        elif isinstance(fault, tuple):
            self.reply(*fault)
        elif fault == "drop":
            self.close_connection = True
        elif fault == "no logprobs":
            self.reply(200, json.loads(json.dumps(reply).replace('"logprobs', '"unused')))
        else:
            self.reply(
                status, {"null": None, "no choices": {"choices": None}}.get(fault, reply), cut=fault == "truncated"
            )

    def authorised(self):
        self.server.headers.append(dict(self.headers))
        sent = self.headers.get("x-goog-api-key") or self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.server.key not in (None, sent):
            self.reply(401, {"error": {"message": f"Incorrect key: {sent}", "code": 401}})
        return self.server.key in (None, sent)

    def reply(self, status, value, cut=False, **headers):
        data = json.dumps(value).encode()[: 40 if cut else None]
        self.send_response(status)
        for name, text in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def client(server, **settings):
    return Verifier(server.model, base_url=server.url, **settings)
