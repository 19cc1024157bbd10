"""Real model servers on loopback. `make test-servers` and `make test-vllm` install them."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

_VLLM_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
}


def llama_server(model, *options):
    folder = Path(os.environ["VERIFIER_RL_LLAMACPP"])
    command = [folder / "env/bin/llama-server", "-m", folder / f"{Path(model).name}.gguf", "-c", "4096", "-np", "2"]
    return _running([*command, "--offline", *(folder / x if x.endswith(".gguf") else x for x in options)], {})


def vllm_server(model, *options):
    python = Path(os.environ["VERIFIER_RL_VLLM"], "bin/python").absolute()
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, "--dtype", "float32", "--enforce-eager"]
    command += ["--kv-cache-memory-bytes", "2000000000", "--max-model-len", "4096", "--max-num-seqs", "8"]
    command += ["--enable-prompt-tokens-details", "-cc", '{"custom_ops":["none"]}']
    return _running([*command, *options], _VLLM_ON_A_CPU)


@contextmanager
def _running(command, variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [*command, "--host", "127.0.0.1", "--port", port]
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 600
            while True:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                assert process.poll() is None, "The server ended"
                assert time.monotonic() < deadline, "The server did not start"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
