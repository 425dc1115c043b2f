"""The ``fa-fused`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fa_fused.cli.bench import bench
from fa_fused.cli.doctor import doctor
from fa_fused.cli.explain import explain
from fa_fused.cli.models import UsageError
from fa_kernels.runtime.target import NAMED_TARGETS


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fa-fused", epilog="Settings are read from FA_FUSED_*.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("doctor", help="the GPU, versions and backends").set_defaults(run=doctor)

    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    shared.add_argument("--batch", type=_positive, default=1)
    shared.add_argument("--tokens", type=_positive, help="default: 4096, or the model's limit")
    shared.add_argument("--layers", type=_positive, help="take only the first layers")
    shared.add_argument(
        "--fp8", choices=("token", "tensor", "none"), default="token", help="of the linears' inputs"
    )
    shared.add_argument("--attention", choices=("sdpa", "eager"), help="default: the model's")

    command = commands.add_parser("explain", parents=[shared], help="what each layer would get")
    command.add_argument("--decode", action="store_true", help="a decode step, and not a prompt")
    command.add_argument("--target", choices=NAMED_TARGETS, help="default: this GPU, or else sm90")
    command.add_argument("--json", action="store_true")
    command.add_argument("--graph", action="store_true", help="print the rewritten graph too")
    command.set_defaults(run=explain)

    command = commands.add_parser("bench", parents=[shared], help="time it against stock Inductor")
    command.add_argument("--random", action="store_true", help="random weights: no download")
    command.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    command.set_defaults(run=bench)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except UsageError as error:
        print(f"fa-fused: {error}", file=sys.stderr)
        return 1
    return 0
