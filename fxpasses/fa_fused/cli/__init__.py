"""The ``fa-fused`` command."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from fa_fused.cli.bench import bench
from fa_fused.cli.check import check
from fa_fused.cli.doctor import doctor, version_of
from fa_fused.cli.errors import UsageError, failing_as
from fa_fused.cli.explain import explain
from fa_fused.common import config
from fa_kernels.runtime.target import NAMED_TARGETS


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _budget(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a relative error, such as 0.05")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fa-fused", epilog="Settings are read from FA_FUSED_*.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version_of('fa-fused')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("doctor", help="the GPU, versions and backends").set_defaults(run=doctor)

    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    common.add_argument("--batch", type=_positive, default=1)
    common.add_argument("--layers", type=_positive, help="take only the first layers")
    common.add_argument("--attention", choices=("sdpa", "eager"), help="default: the model's")

    shared = argparse.ArgumentParser(add_help=False, parents=[common])
    shared.add_argument("--tokens", type=_positive, help="default: 4096, or the model's limit")
    shared.add_argument(
        "--fp8",
        choices=("token", "tensor", "none"),
        help="of the linears' inputs; default: as the config says, or else token",
    )

    command = commands.add_parser("explain", parents=[shared], help="what each layer would get")
    command.add_argument("--decode", action="store_true", help="a decode step, and not a prompt")
    command.add_argument("--target", choices=NAMED_TARGETS, help="default: this GPU, or else sm90")
    command.add_argument("--json", action="store_true")
    command.add_argument("--graph", action="store_true", help="print the rewritten graph too")
    command.set_defaults(run=explain)

    command = commands.add_parser("bench", parents=[shared], help="time it against stock Inductor")
    command.add_argument("--random", action="store_true", help="random weights: no download")
    command.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    command.add_argument("--new-tokens", type=_positive, default=128, help="of generate()")
    command.set_defaults(run=bench)

    command = commands.add_parser("check", parents=[common], help="what 8 bits cost on your text")
    command.add_argument("--text", type=Path, metavar="FILE", required=True, help="in UTF-8")
    command.add_argument("--tokens", type=_positive, help="in a row; default: 512")
    command.add_argument("--fp8", choices=("token", "none"), help="of the linears; default: token")
    command.add_argument("--max-error", type=_budget, help="find the skip_layers that keep to it")
    command.add_argument("--target", choices=NAMED_TARGETS, help="default: this GPU, or else sm90")
    command.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    command.set_defaults(run=check)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.run is not doctor:
            with failing_as("a setting is wrong", "Correct it, or unset it."):
                config.resolve({})
        options.run(options)
    except UsageError as error:
        print(f"fa-fused: {error}", file=sys.stderr)
        return 1
    return 0
