"""The user's files: prompts without answers, prompts with answers, and a schema."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from studio import paths
from studio.config import DataConfig
from studio.config.synthesize import Recipe, SynthesizeConfig
from studio.data.columns import pieces
from studio.data.dataset import Dataset
from studio.data.examples import Conversation, Message
from studio.data.rows import BadRow, counted
from studio.data.sources.splits import TABLE_SUFFIXES, suffix_of
from studio.data.unanswered.prompts import PromptFormat
from studio.data.unanswered.sheet import read_sheet
from studio.errors import StudioError
from studio.events import Monitor

PASSAGES = "passages.jsonl"
MAX_ANSWERED = 10_000
_MAX_SCHEMA_BYTES = 2**17


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """The readers name a run file's settings."""
    try:
        yield
    except StudioError as error:
        at_fault = error.field if error.field in SynthesizeConfig.model_fields else field
        raise StudioError(error.cause, error.remedy, field=at_fault) from None


def recipe_for(config: SynthesizeConfig) -> Recipe:
    if config.kind != "auto":
        return config.kind
    is_told = config.instruction or config.labels or config.json_schema or config.examples or config.columns
    are_tables = all(
        suffix_of(name) in TABLE_SUFFIXES and Path(name).name != PASSAGES for name in config.paths
    )
    return "prompts" if is_told or are_tables else "documents"


def read_prompts(config: SynthesizeConfig, monitor: Monitor) -> list[list[Message]]:
    """The turns to answer, for each row. They are found as `predict` finds them."""
    named = "".join(
        f"{{{field}}}" for choice in config.columns.values() for field in pieces(choice, ())[1::2]
    )
    reading = DataConfig.parse({"path": config.paths})
    sheet = read_sheet(reading.changed({"columns": {"prompt": named or "prompt"}}), monitor)
    chosen = {"prompt": "text"} | config.columns if sheet.is_lines else config.columns
    builder = PromptFormat({}, chosen, sheet.columns, None).builder(reading)
    prompts = []
    faults = []
    for row in sheet.rows:
        monitor.check()
        try:
            chat = builder.build(row)
            if chat.tools or any(
                message.keys() & {"tool_calls", "tool_call_id"} for message in chat.messages
            ):
                raise BadRow("It has tools, which a teacher is not offered.")
            prompts.append([{"role": one["role"], "content": one["content"]} for one in chat.messages])
        except BadRow as bad:
            faults.append(bad.reason)
    for warning in sheet.warnings:
        monitor.warn(warning)
    if not prompts:
        raise StudioError(f"No row makes a prompt. {faults[0]}", "Choose another file or column.")
    if faults:
        monitor.warn(f"Left out {counted(len(faults), 'row')}. The first: {faults[0]}")
    return prompts


def read_answered(name: str | None, field: str, monitor: Monitor) -> list[tuple[str, str]]:
    """The last prompt and the answer of each row, in any layout that trains."""
    if not name:
        return []
    with blaming(field):
        dataset = Dataset.open(DataConfig.parse({"path": name}), monitor, limit=MAX_ANSWERED + 1)
        dataset.require_examples(field)
        if len(dataset) > MAX_ANSWERED:
            raise StudioError(f"{Path(name).name} has over {MAX_ANSWERED:,} rows.", "Choose fewer.")
        examples = [dataset.example(int(row)) for row in dataset.usable.nonzero()[0]]
        chats = [one.messages for one in examples if isinstance(one, Conversation) and len(one.messages) > 1]
        if not chats:
            remedy = "Give it a column named question or prompt, and one named answer."
            raise StudioError(f"{Path(name).name} has no prompts with answers.", remedy)
    if left_out := len(dataset) - len(chats):
        monitor.warn(
            f"Left out {counted(left_out, 'row')} of {Path(name).name} without a prompt and an answer."
        )
    return [(chat[-2]["content"], chat[-1]["content"].strip()) for chat in chats]


def read_schema(name: str) -> dict[str, Any]:
    from jsonschema import Draft202012Validator, SchemaError

    path = paths.expand(name)
    if not path.is_file() or path.stat().st_size > _MAX_SCHEMA_BYTES:
        raise StudioError(
            f"There is no file of up to 128 KB at {name}.", "Check the path.", field="json_schema"
        )
    try:
        schema = json.loads(path.read_bytes())
        Draft202012Validator.check_schema(schema)
    except (ValueError, RecursionError, SchemaError) as error:
        reason = str(error).partition("\n")[0]
        cause = f"{path.name} is not a JSON Schema: {reason:.200}."
        raise StudioError(cause, "Correct it.", field="json_schema") from None
    if not isinstance(schema, dict) or schema.get("type") not in ("object", "array"):
        remedy = 'Give it "type": "object" or "array". For one of a few words, use labels.'
        raise StudioError(f"{path.name} does not describe an object or a list.", remedy, field="json_schema")
    return schema
