"""Has a run keep the background of its exam, as it starts."""

from collections.abc import Sequence
from dataclasses import replace

from studio.engine.text.corpus import Split
from studio.errors import StudioError
from studio.events import Monitor
from studio.runs.folder import RunFolder
from studio.scoring.background import Background


def keep_background(split: Split, documents: Sequence[str], run: RunFolder, monitor: Monitor) -> None:
    held = split.validation
    background = Background.of_rows(held.dataset, held.rows.tolist()) if held else Background()
    # The user may have written all of the exam.
    teacher = background.teacher or Background.of_rows(split.train.dataset, ()).teacher
    try:
        replace(background, teacher=teacher).about(documents, monitor).keep(run)
    except StudioError as error:
        error.field = "evaluation.documents"
        raise
