"""Lists all that is public, one fact a line. Run as a module, it prints the list."""

import argparse
import dataclasses
import inspect
import re
from unittest import mock

import pytest

import fa_fused
from fa_fused.cli import main


def _parameters(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f"#{index}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "*"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({place} {parameter.name}{default})"


def _names():
    for module in (fa_fused, fa_fused.hf):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if not inspect.isclass(value):
                yield from _parameters(name, value)
                continue
            for member, method in vars(value).items():
                if inspect.isfunction(method) and (member == "__init__" or member[0] != "_"):
                    yield from _parameters(f"{name}.{member}", method)
                elif isinstance(method, property):
                    yield f"{name}.{member}"
            if dataclasses.is_dataclass(value):
                yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))


def _valid(**settings):
    with pytest.raises(ValueError) as error:
        fa_fused.backend(**settings)
    return re.split(", ", str(error.value).partition("valid: ")[2])


def _settings():
    for name in _valid(unknown=1):
        yield from (f"setting {name}: {value}" for value in _valid(**{name: 1.5}))


def _flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = KeyError
        with pytest.raises(KeyError):
            main([])
    (commands,) = (a.choices for a in parse.call_args.args[0]._actions if a.choices)
    for command, parser in commands.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield from (f"{command} {flag} {value}".strip() for value in action.choices or [""])


def surface():
    return [*_names(), *_settings(), *_flags()]


if __name__ == "__main__":
    print(*surface(), sep="\n")
