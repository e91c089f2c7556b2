"""Known layouts, as short entries on top of paths, templates and conditions."""

from collections.abc import Callable

from studio.data.mapping.known import choices, lists, names, ranked
from studio.data.mapping.known.entry import Columns, Known
from studio.data.mapping.sample import Sample

# In order: each sees the parts that the usual names, and the entries before it, have settled.
ENTRIES: tuple[Callable[[Sample, Columns], Known | None], ...] = (
    ranked.judged_pair,
    ranked.named_pair,
    ranked.marked_list,
    choices.multiple_choice,
    names.other_names,
    lists.intents,
    lists.dialogue,
    ranked.rejected_beside_answer,
    names.model_attempt,
    lists.first_answer,
    names.label_names,
    names.task_definition,
    names.structured_context,
    names.documents,
    names.reasoning,
    names.text_beside_answers,
    lists.turn_mask,
    lists.unattributed_turns,
)
