"""The table of families in docs/models.md says what the records do and the other tests show."""

from pathlib import Path

import pytest
import transformers

import studio
from studio.models import support
from studio.models.families import FAMILIES, family_of, gguf_obstacle
from tests import today
from tests.export.test_today import EARLIER, MODELS


def table():
    """Each row's cells by their headings, for each model type."""
    page = (Path(studio.__file__).parents[1] / "docs" / "models.md").read_text(encoding="utf-8")
    lines = page.partition("## Families\n\n")[2].partition("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {
        name.strip("`"): dict(zip(headings[2:], answers, strict=True))
        for _, names, *answers in rows
        for name in names.split(", ")
    }


def text_type(name):
    return today.config(name).get_text_config().model_type


@pytest.fixture(scope="module")
def configs():
    """Of the tiny models that the tests take through training and export, and of the family that is refused."""
    known = [name for name, one in today.FAMILIES.items() if one.model_type in transformers.CONFIG_MAPPING]
    overrides = {family: changes for family, changes, _ in MODELS.values()}
    return {
        **{name: transformers.AutoConfig.for_model(name) for name in EARLIER},
        **{text_type(name): today.config(name, **overrides.get(name, {})) for name in known},
        "gemma3n_text": transformers.AutoConfig.for_model("gemma3n"),
    }


def test_each_row_is_true(configs):
    in_ollama = {*EARLIER, *(text_type(family) for family, *_ in MODELS.values())}
    wanted = {}
    for name, config in configs.items():
        loads = not support.obstacle(config.to_dict())
        answers = {
            "Trains": loads,
            "Adapter and merged export": loads,
            "GGUF": not gguf_obstacle(config.to_dict()),
            "Ollama": name in in_ollama,
            "Fused": family_of(name).fusable,
        }
        wanted[name] = {heading: "yes" if answer else "no" for heading, answer in answers.items()}
    assert {name: row for name, row in table().items() if name in transformers.CONFIG_MAPPING} == wanted


def test_every_record_has_a_row():
    assert {family.model_types[0] for family in FAMILIES} <= table().keys()
