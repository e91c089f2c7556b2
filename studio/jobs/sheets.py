"""A file to answer, read as a model's training data was. Nothing here needs torch."""

from contextlib import suppress

from studio.config import DataConfig, PredictConfig
from studio.data.columns import pieces
from studio.data.dataset import Dataset
from studio.data.rows import BadRow
from studio.data.unanswered.prompts import PromptBuilder, PromptFormat
from studio.data.unanswered.sheet import Sheet, read_sheet
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs.outputs import resolve_for
from studio.models.trained import TrainedModel
from studio.results.predictions import SheetPreview

_PREVIEW_ROWS = 200


def preview(config: PredictConfig, monitor: Monitor) -> SheetPreview:
    """From the first rows, and without the model's weights."""
    model = resolve_for("source", config.source, monitor, weights=False, trust=config.trust_remote_code)
    sheet, prompts = _open(config, model, _trained_columns(model, monitor), monitor, _PREVIEW_ROWS)
    turns: tuple[tuple[str, str], ...] = ()
    if None not in prompts.fields.values():
        builder = prompts.builder(_reading(config, model))
        for row in sheet.rows:
            with suppress(BadRow):
                turns = tuple((turn["role"], turn["content"]) for turn in builder.build(row).messages)
                break
    return SheetPreview(tuple(sheet.columns), prompts.fields, turns)


def open_sheet(config: PredictConfig, model: TrainedModel, monitor: Monitor) -> tuple[Sheet, PromptBuilder]:
    reading = _reading(config, model)
    trained = _trained_columns(model, monitor)
    _, prompts = _open(config, model, trained, monitor, _PREVIEW_ROWS)
    prompts.builder(reading)  # A missing column is refused at once.
    sheet, prompts = _open(config, model, trained, monitor, None)
    return sheet, prompts.builder(reading)


def _open(
    config: PredictConfig, model: TrainedModel, trained: dict[str, str], monitor: Monitor, limit: int | None
) -> tuple[Sheet, PromptFormat]:
    choices = [*config.columns.values(), *trained.values()]
    named = "".join(f"{{{field}}}" for choice in choices for field in pieces(choice, ())[1::2])
    reading = _reading(config, model).changed({"columns": {"prompt": named or "prompt"}})
    try:
        sheet = read_sheet(reading, monitor, limit)
    except StudioError as error:
        raise StudioError(error.cause, error.remedy, field="data") from None
    system = model.system_prompt if config.system is None else config.system
    chosen = config.columns if config.system is None else config.columns | {"system": ""}
    prompts = PromptFormat(trained, chosen, sheet.columns, system)
    if sheet.is_lines and len(prompts.fields) == 1:  # A line has no column to be named by.
        prompts = PromptFormat(trained, {"prompt": "text"} | chosen, sheet.columns, system)
    return sheet, prompts


def _reading(config: PredictConfig, model: TrainedModel) -> DataConfig:
    own = {name: getattr(config, name) for name in ("unfold", "header", "encoding")}
    roles = model.run.config().data.roles if model.run else {}
    return DataConfig.parse({"path": config.data, "hidden_rows": True, "roles": roles, **own})


def _trained_columns(model: TrainedModel, monitor: Monitor) -> dict[str, str]:
    if model.task and model.task.columns:
        return model.task.columns
    if not model.run:
        return {}
    data = model.run.config().data  # Version 1 kept only the columns that the user chose.
    with suppress(StudioError, OSError):
        return dict(Dataset.open(data, monitor, limit=_PREVIEW_ROWS).about["mapping"])
    return data.columns
