"""Today's commands, settings, events and JSON hold all that release f3de32d's did. They may hold more."""

import dataclasses
import math

import pytest
from pydantic import ValidationError

from studio import config, events
from tests.release import surface
from tests.release.support import read_json

THEN = read_json(surface.SNAPSHOT)


def assert_takes_as_much(now, then, name):
    wider = {1: (1, "?", "+", "*"), "+": ("+", "*")}
    assert now["values"] in wider.get(then["values"], [then["values"]]), name
    assert now["required"] <= then["required"], name
    assert now.get("repeats", False) >= then.get("repeats", False), name
    if "choices" in now and "choices" in then:
        assert set(now["choices"]) >= set(then["choices"]), name


@pytest.mark.parametrize("command", THEN["commands"])
def test_a_command_keeps_its_arguments(command):
    now, then = surface.arguments(command), THEN["commands"][command]
    assert set(now["commands"]) >= set(then["commands"])
    assert not then["flags"].keys() - now["flags"].keys()
    for flag, facts in now["flags"].items():
        if flag in then["flags"]:
            assert_takes_as_much(facts, then["flags"][flag], flag)
        else:
            assert not facts["required"], flag
    count = len(then["positionals"])
    for facts, old in zip(now["positionals"][:count], then["positionals"], strict=True):
        assert_takes_as_much(facts, old, "a positional")
    assert not any(facts["required"] for facts in now["positionals"][count:])


@pytest.mark.parametrize("name", THEN["config"])
def test_a_config_keeps_its_fields_with_their_defaults_and_ranges(name):
    now, then = surface.settings(name), THEN["config"][name]
    assert not then.keys() - now.keys()
    assert all("default" in now[key] for key in now.keys() - then.keys())
    for key, old in then.items():
        new = now[key]
        if "default" in old:
            assert new.get("default", "required") == old["default"], key
        assert set(new.get("types", [])) >= set(old.get("types", [])), key
        assert set(new.get("choices", [])) >= set(old.get("choices", [])), key
        assert new.get("minimum", -math.inf) <= old.get("minimum", -math.inf), key
        assert new.get("maximum", math.inf) >= old.get("maximum", math.inf), key


@pytest.mark.parametrize("name", THEN["config"])
def test_a_config_is_frozen(name):
    with pytest.raises(ValidationError, match="frozen"):
        setattr(getattr(config, name).model_construct(), next(iter(THEN["config"][name])), None)


@pytest.mark.parametrize("name", THEN["events"])
def test_an_event_keeps_its_fields(name):
    then = THEN["events"][name]
    # In order, since `case Step(step, epoch)` matches by position.
    assert surface.event_fields(name)[: len(then)] == then
    event = getattr(events, name)(**dict.fromkeys(then, 0))
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(event, then[0], 1)


@pytest.mark.parametrize("name", THEN["json"])
def test_json_output_keeps_its_keys_and_their_types(stored, name):
    now, then = surface.json_keys(name, stored), THEN["json"][name]
    assert not then.keys() - now.keys()
    typed = {key: kind for key, kind in then.items() if kind != "NoneType"}
    assert {key: now[key] for key in typed} == typed


def test_the_fake_quantizer_keeps_its_signature():
    now, then = surface.quantizer_parameters(), THEN["FakeQuantizer"]
    positional = [parameter for parameter in then if parameter["kind"] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    defaults = {parameter["name"]: parameter["default"] for parameter in now}
    assert defaults.items() >= {parameter["name"]: parameter["default"] for parameter in then}.items()
