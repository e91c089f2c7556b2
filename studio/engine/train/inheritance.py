"""What a run keeps of the model that it goes on from. A few corrections are too few to show a task of their own."""

from dataclasses import replace

from studio.config import DataConfig
from studio.data.answers import FEW_TO_SHOW_A_TASK
from studio.engine.evaluate.tasks import task_on
from studio.engine.text import kept
from studio.engine.text.corpus import Examples, Split
from studio.models.trained import TrainedModel
from studio.results.plan import Choice
from studio.results.task import Task


def task_choices(data: DataConfig, earlier: Task | None, whole: Split) -> tuple[Choice, ...]:
    """The model's `earlier` task, if the user has named none and the examples show none."""
    if earlier and data.task == "auto" and whole.task.kind == "text" and _goes_on_with(earlier, whole):
        return (Choice("data.task", earlier.kind, "The starting model's own, which these few examples fit."),)
    return ()


def task_after(earlier: Task | None, whole: Split) -> Task:
    """It is of the examples' own kind, with whatever they are too few to show."""
    own = whole.task
    if not earlier or own.kind != earlier.kind:
        return own
    if _goes_on_with(earlier, whole):
        new = [label for label in own.labels if label not in earlier.labels]
        task = replace(earlier, labels=(*earlier.labels, *new), columns=own.columns)
    else:
        task = own.after(earlier)
    # Chats have no columns to ask a sheet by.
    is_chat = task.has_one_right_answer and "prompt" not in own.columns
    return replace(task, columns=earlier.columns) if is_chat else task


def _goes_on_with(earlier: Task, whole: Split) -> bool:
    is_unclear = whole.train.kind != "text" and len(whole.train) < FEW_TO_SHOW_A_TASK
    return is_unclear and task_on(whole.train, whole.task, earlier) is earlier


def system_prompt_after(parent: TrainedModel, examples: Examples) -> str | None:
    """One example shares its system prompt with nothing, unless with the parent's."""
    if len(examples) == 1 and kept.opening(examples.example(0))[:1] == [
        {"role": "system", "content": parent.system_prompt}
    ]:
        return parent.system_prompt
    return kept.shared_system_prompt(examples)
