"""Runs a script as two gloo ranks. Its first arguments are the path of their store and its rank."""

import os
import subprocess
import sys


def run_two_ranks(script, tmp_path, *arguments):
    command = [sys.executable, script, str(tmp_path / "store")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": environment, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, str(rank), *arguments], **options) for rank in range(2)]
    try:
        for rank in ranks:
            errors = rank.communicate(timeout=300)[1]
            assert rank.returncode == 0, errors
    finally:
        for rank in ranks:
            rank.kill()
