"""Whether some examples are of a task."""

from collections.abc import Callable

from studio.data.answers import folded
from studio.data.examples import Example
from studio.data.prepared.json_forms import value_of
from studio.results.task import Task
from studio.scoring.cases import cases_in
from studio.scoring.structured import schema_fault

_SAMPLE = 200


def fits(task: Task, example: Callable[[int], Example], count: int) -> bool:
    """By most of a sample of the `count` examples."""
    cases = cases_in(map(example, range(0, count, 1 + count // _SAMPLE)))
    if task.kind == "tools":
        return any(case.tools or case.calls for case in cases)
    if task.kind == "labels":
        known = set(map(folded, task.labels))
        return 2 * sum(folded(case.text) in known for case in cases) > len(cases)
    if task.kind == "json":
        values = [value for case in cases if (value := value_of(case.text)) is not None]
        return 2 * sum(not schema_fault(value, task.schema or {}) for value in values) > len(cases)
    return False
