"""``vllm serve`` with our backend, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from support.decoders import tiny_decoder

pytest.importorskip("vllm")


def completions(port, batch, length):
    body = {"prompt": [[5 + n] * (length - n) for n in range(batch)], "max_tokens": 9}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body | {"temperature": 0, "return_token_ids": True}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return [choice["token_ids"] for choice in json.load(reply)["choices"]]


def serve(folder):
    """Returns the answer to a lone request, and the server's log."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    command += ["--attention-backend", "CUSTOM", "--kv-cache-dtype", "fp8", "--quantization", "fp8"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--skip-tokenizer-init"]
    command += ["--kv-cache-memory-bytes", str(1 << 28), "--gpu-memory-utilization", "0.05"]
    command += ["--max-num-seqs", "40", "--no-enable-flashinfer-autotune"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    server, log = subprocess.Popen(command, **pipes, start_new_session=True), ""
    try:
        while "startup complete" not in log:
            line = server.stdout.readline()
            assert line, log
            log += line
        answer = completions(port, 1, 5)
        for batch, length in ((1, 120), (3, 100), (40, 60), (2, 4000), (17, 700)):
            assert [*map(len, completions(port, batch, length))] == [9] * batch
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        log += server.communicate()[0]
    return answer, log


@pytest.mark.gpu
def test_it_answers_and_builds_nothing_after_start_up(tmp_path):
    tiny_decoder(num_attention_heads=4, max_position_embeddings=4096).save_pretrained(tmp_path)
    (answer, log), (again, cached_log) = serve(tmp_path), serve(tmp_path)
    assert "rms_norm + quant + linear" in log and "in one graph" not in cached_log
    assert "compiled after warmup" not in log + cached_log
    assert again == answer
