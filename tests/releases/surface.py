"""What a program can rely on, as lines of text: names, arguments, flags and config keys."""

import argparse
import inspect
from pathlib import Path
from unittest import mock

from lightning.pytorch.strategies import StrategyRegistry
from omegaconf import OmegaConf

import lightning_ft
from lightning_ft.cli.main import main


def surface():
    return sorted({*_names(), *_flags(), *_config_keys()})


def _names():
    for name in lightning_ft.__all__:
        value = getattr(lightning_ft, name)
        yield name
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        else:
            yield from _arguments(name, value)
    yield from _arguments("FaultInjector.random", lightning_ft.FaultInjector.random)
    for name, entry in StrategyRegistry.items():
        if entry["strategy"].__module__.startswith("lightning_ft"):
            yield f"strategy={name!r} is {entry['strategy'].__name__}"


def _arguments(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        argument = parameter.replace(annotation=parameter.empty)
        yield f"{name}({argument})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}: argument {position} is {parameter.name}"


class _Parsing(Exception):
    pass


def _flags():
    def stop(parser, *_):
        raise _Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            main([])
    except _Parsing as parsing:
        (commands,) = parsing.args[0]._subparsers._group_actions
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"lightning-ft {command} {flag} (default {action.default})"


def _config_keys():
    checkout = Path(lightning_ft.__file__).parents[1]
    for file in (*checkout.glob("conf/**/*.yaml"), *checkout.glob("lightning_ft/conf/**/*.yaml")):
        name = file.relative_to(checkout).as_posix()
        yield name
        yield from (f"{name}: {key}" for key in _keys(OmegaConf.to_container(OmegaConf.load(file))))


def _keys(node):
    for key, value in node.items():
        if isinstance(value, dict) and value:
            yield from (f"{key}.{inner}" for inner in _keys(value))
        elif key != "defaults":
            yield f"{key}={value}" if key == "_target_" and value.startswith("lightning_ft") else key
