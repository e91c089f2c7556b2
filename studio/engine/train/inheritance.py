"""What a run keeps of the model that it goes on from. A few corrections are too few to show a task of their own."""

from dataclasses import replace

from studio.engine.evaluate.tasks import task_on
from studio.engine.text import kept
from studio.engine.text.corpus import Examples, Split
from studio.models.trained import TrainedModel
from studio.results.task import Task

_FEW_EXAMPLES = 50  # Fewer may well lack some of the keys, or any call.


def task_after(parent: TrainedModel, data: Split) -> Task:
    """The setting `data.task` cannot decide: a run stores "text" there for any rows that showed no other task."""
    own = data.task
    earlier = parent.task
    if not earlier or data.train.kind == "text":
        return own
    is_unclear = own.kind in ("text", earlier.kind) and len(data.train) < _FEW_EXAMPLES
    if is_unclear and task_on(data.train, own, earlier) is earlier:
        new = [label for label in own.labels if label not in earlier.labels]
        task = replace(earlier, labels=(*earlier.labels, *new), columns=own.columns)
    else:
        task = own.after(earlier)
    # Chats have no columns to ask a sheet by.
    is_same_task = task.kind == earlier.kind and task.has_one_right_answer
    return replace(task, columns=earlier.columns) if is_same_task and "prompt" not in own.columns else task


def system_prompt_after(parent: TrainedModel, examples: Examples) -> str | None:
    """One example shares its system prompt with nothing, unless with the parent's."""
    if len(examples) == 1 and kept.opening(examples.example(0))[:1] == [
        {"role": "system", "content": parent.system_prompt}
    ]:
        return parent.system_prompt
    return kept.shared_system_prompt(examples)
