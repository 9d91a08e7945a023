"""Describe the public interface as JSON, and list where one description breaks an older one."""

import argparse
import dataclasses
import enum
import importlib
import inspect
from unittest import mock

import pintune as pt
from pintune._cli.main import main
from tests.released import cases

MODULES = ["pintune", "pintune.control", "pintune.sklearn", "pintune.transformers"]
PROTOCOLS = {"__bool__", "__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
# Users get these from pintune and don't build them, so their constructors are free to change.
RETURNED = {"Diagnosis", "Guard", "History", "Patch", "Result", "RobustHistory", "UpdateCheck"}
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
WIDER = [("nargs", None, "?"), ("repeats", False, True)]  # Every old command still parses.
UNSET = {"None", "False", "[]", "()"}  # Of a flag, these all say that it wasn't given.


def describe():
    objects, found = _examples(), {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, entry = getattr(module, name), {}
            if inspect.isclass(value):
                entry = _class(value, objects.get(name))
                if name not in RETURNED and not issubclass(value, enum.Enum):
                    entry["parameters"] = _parameters(value.__init__)[1:]
            elif callable(value):
                entry = {"parameters": _parameters(value)}
            found[f"{module.__name__}.{name}"] = entry
    found |= {name: _class(type(value), value) for name, value in objects.items()}
    return found | _commands()


def breaks(old, new):
    """What code written for ``old`` would trip over in ``new``."""
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        problems = [*breaks(was.get("members", {}), now.get("members", {}))]
        if "parameters" in was:
            problems += _broken_calls(was["parameters"], now.get("parameters"))
        for key in ("bases", "choices"):
            if now.get(key) is not None or key == "bases":
                lost = [item for item in was.get(key) or [] if item not in now.get(key, [])]
                problems += [f"{item} is no longer among its {key}" for item in lost]
        if now.get("choices") and was.get("choices") is None:
            problems.append("it takes only some values")
        for key in ("value", "default", "nargs", "repeats"):
            if (
                key in was
                and was[key] != now.get(key)
                and (key, was[key], now.get(key)) not in WIDER
                and not (key == "default" and {was[key], now.get(key)} <= UNSET)
            ):
                problems.append(f"its {key} went from {was[key]} to {now.get(key)}")
        for key, member in now.get("members", {}).items():
            if member.get("required") and not was["members"].get(key, {}).get("required"):
                problems.append(f"{key} is now required")
        yield from (f"{name}: {problem}" for problem in problems)


def _broken_calls(old, new):
    if new is None:
        yield "it can't be called"
        return
    named = {p["name"]: p for p in new}
    for place, was in enumerate(old):
        name, now = was["name"], named.get(was["name"])
        if was["kind"].startswith("VAR_"):
            if all(p["kind"] != was["kind"] for p in new):
                yield f"*{name} is gone"
        elif now is None:
            yield f"{name} is gone"
        elif now["kind"] not in (was["kind"], "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is passed in another way"
        elif was["kind"] in BY_POSITION and new.index(now) != place:
            yield f"{name} has moved"
        elif "default" in was and was["default"] != now.get("default"):
            yield f"the default of {name} went from {was['default']} to {now.get('default')}"
    for name in named.keys() - {p["name"] for p in old}:
        if "default" not in named[name] and not named[name]["kind"].startswith("VAR_"):
            yield f"{name} is now required"


def _examples():
    """Instances show attributes that their classes lack, and types that aren't exported."""
    model, x = cases.mlp(), cases.normal(0, 10, 6)
    learn, keep = cases.mistakes(model, x, 1)
    result = pt.tune(model, learn, keep, holdout=keep)
    with pt.protect(model, keep) as guard:
        cases.train(model, guard, range(1))
    return {
        "Labels": keep,
        "Outputs": pt.Outputs.record(model, x),
        "Completions": pt.Completions(cases.tokenizer(), ["The capital"], [" of"]),
        "ControlledODE": pt.control.ControlledODE(n_in=2, n_out=1),
        "TuningError": pt.TuningError("no solution"),
        "Guard": guard,
        "Result": result,
        "Patch": result.patch,
        "Holdout": result.holdout,
        "Iteration": result.history[0],
        "Verification": pt.verify(model, keep),
        "PinRef": pt.verify(cases.mlp(), learn).broken[0],
    }


def _class(cls, example):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pintune")]
    names = {name for base in ours for name in vars(base)} | {*getattr(example, "__dict__", ())}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    members = {}
    for name in sorted(names):
        value = getattr(cls, name, None)
        if name.startswith("_") and name not in PROTOCOLS:
            continue
        if inspect.isroutine(value) and getattr(value, "__module__", "").startswith("pintune"):
            members[name] = {} if name in PROTOCOLS else {"parameters": _parameters(value)}
        elif not callable(value):
            members[name] = {"value": value.value} if isinstance(value, enum.Enum) else {}
    bases = [b.__name__ for b in cls.__mro__[1:] if b.__name__ in _PROMISED_BASES]
    return {"bases": bases, "members": members}


_PROMISED_BASES = {
    *("BaseEstimator", "ClassifierMixin", "History", "Manifold", "Module", "RegressorMixin"),
    *("RuntimeError", "TrainerCallback", "TuningError", "ValueError", "str", "tuple"),
}


def _parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name}
        | ({} if p.default is p.empty else {"default": _shown(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


def _shown(value):
    value = value.value if isinstance(value, enum.Enum) else value
    return getattr(value, "__name__", None) or repr(value)


class _Parsed(Exception):
    pass


def _commands():
    def stop(parser, *args, **kwargs):
        raise _Parsed(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            main([])
    except _Parsed as parsed:
        (parser,) = parsed.args
    (commands,) = (a.choices for a in parser._actions if isinstance(a.choices, dict))
    parsers = {"$ pintune": parser} | {f"$ pintune {name}": p for name, p in commands.items()}
    return {name: {"members": _flags(own, name.split()[-1])} for name, own in parsers.items()}


def _flags(parser, command):
    """A flag that isn't given leaves its keyword at the function's default."""
    found, places, function = {}, iter(range(1, 100)), getattr(pt, command, lambda: None)
    usual = {name: own.default for name, own in inspect.signature(function).parameters.items()}
    for action in parser._actions:
        default = usual.get(action.dest) if action.default is None else action.default
        default = None if default is inspect.Parameter.empty else default
        for name in action.option_strings or [f"argument {next(places)}"]:
            found[name] = {
                "default": _shown(default),
                "nargs": action.nargs,
                "repeats": isinstance(action, argparse._AppendAction),
                "required": action.required,
                "choices": action.choices and [_shown(choice) for choice in action.choices],
            }
    return found
