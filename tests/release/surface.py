"""Describes the public surface as plain data, so that two releases can be compared."""

import argparse
import dataclasses
import inspect
from pathlib import Path
from unittest import mock

from pydantic_core import to_jsonable_python

from studio import config, events
from studio.engine.compress.quantizer import FakeQuantizer
from tests.release.support import whetstone, whetstone_json

SNAPSHOT = Path(__file__).with_name("v1-surface.json")
_LABELLED = ("memory", "mapping", "changes")  # tables whose keys are wording or the user's own

# The fields of each job's result that docs/api.md lists, or links to.
RESULT_FIELDS = {
    "train": "run_dir state step metrics",
    "inspect_data": "shape rows usable problems.file problems.line problems.reason findings lengths",
    "evaluate": "scores.loss scores.perplexity scores.exact_match scores.preference_accuracy scores.stop_rate "
    "scores.general_loss scores.examples scores.tokens scores.answered samples base outcome headline "
    "sentences use_step",
    "reply": "text ending",
    "export": "folder models.kind models.path models.size_bytes models.check.verdict",
    "prune": "path global_sparsity perplexity_before perplexity_after",
    "merge": "path parameters size_bytes",
}


def _parser(command):
    """The parser that answers `whetstone COMMAND --help`, wherever it is built."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        whetstone(*command.split()[1:], "--help")
    return print_help.call_args.args[0]


def arguments(command):
    """The flags, positionals and subcommands of a command such as "whetstone queue add"."""
    found = {"flags": {}, "positionals": [], "commands": []}
    for action in _parser(command)._actions:
        if isinstance(action, argparse._SubParsersAction):
            found["commands"] = sorted(action.choices)
            continue
        facts = {"values": 1 if action.nargs is None else action.nargs, "required": action.required}
        if action.choices:
            facts["choices"] = list(action.choices)
        if isinstance(action, argparse._AppendAction):
            facts["repeats"] = True
        if action.option_strings:
            found["flags"] |= dict.fromkeys(action.option_strings, facts)
        else:
            found["positionals"].append(facts | {"required": action.nargs not in ("?", "*")})
    return found


def commands(command="whetstone"):
    found = {command: arguments(command)}
    for name in found[command]["commands"]:
        found |= commands(f"{command} {name}")
    return found


def _accepted(schema, definitions):
    """The types, words and bounds in a JSON schema, through its unions and containers."""
    if "$ref" in schema:
        return _accepted(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "enum" in schema or "const" in schema:
        return {"choices": schema.get("enum") or [schema["const"]]}
    found = {"types": [schema["type"]]} if "type" in schema else {}
    for bound in ("minimum", "maximum"):
        if (value := schema.get(bound, schema.get(f"exclusive{bound.title()}"))) is not None:
            found[bound] = value
    for part in [*schema.get("anyOf", []), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(part, dict):
            for key, value in _accepted(part, definitions).items():
                found[key] = found.get(key, []) + value if isinstance(value, list) else value
    return found


def settings(name):
    """Each field of a config class. One without "default" is required."""
    model = getattr(config, name)
    schema, found = model.model_json_schema(), {}
    for key, field in model.model_fields.items():
        found[key] = _accepted(schema["properties"][key], schema.get("$defs", {}))
        if not field.is_required():
            default = field.get_default(call_default_factory=True)
            is_section = hasattr(default, "model_dump")  # Its class has an entry of its own.
            found[key]["default"] = type(default).__name__ if is_section else to_jsonable_python(default)
    return found


def event_fields(name):
    return [field.name for field in dataclasses.fields(getattr(events, name))]


def quantizer_parameters():
    return [
        {"name": parameter.name, "default": parameter.default, "kind": parameter.kind.name}
        for parameter in inspect.signature(FakeQuantizer).parameters.values()
    ]


def keys(value, prefix=""):
    """The type at each dotted key of a JSON value. The items of a list share its key."""
    if isinstance(value, list):
        return {key: kind for item in value for key, kind in keys(item, prefix).items()}
    found = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        found[prefix + key] = "number" if type(item) in (int, float) else type(item).__name__
        if key not in _LABELLED:
            found |= keys(item, f"{prefix}{key}.")
    return found


def json_keys(name, stored):
    """Runs one of the commands that print JSON, on the stored project."""
    run, data, out = stored.run("lora"), stored.project / "data", stored.root / f"{name}-output"
    measure = ["eval", run, "--data", data / "questions.jsonl", "--answers", 1, "--device", "cpu"]
    command = {
        "data": ["data", data / "flawed.jsonl", "--model", stored.base],
        "devices": ["devices"],
        "doctor": ["doctor", "--device", "cpu"],
        "eval": measure,
        "eval-against": [*measure, "--against", stored.base],
        "eval-run": ["eval", run],
        "export": ["export", run, "--format", "adapter", "--device", "cpu", "--out", out],
        "plan": ["plan", stored.project / "run.toml"],
        "prune": ["prune", run, "--device", "cpu", "--out", out],
        "runs": ["runs", run],
    }[name]
    return keys(whetstone_json(*command))


def describe(stored):
    outputs = "data devices doctor eval eval-against eval-run export plan prune runs"
    return {
        "commands": commands(),
        "config": {name: settings(name) for name in config.__all__},
        "events": {name: event_fields(name) for name in events.__all__ if name not in ("Event", "Monitor")},
        "results": {name: fields.split() for name, fields in RESULT_FIELDS.items()},
        "json": {name: json_keys(name, stored) for name in outputs.split()},
        "FakeQuantizer": quantizer_parameters(),
    }
