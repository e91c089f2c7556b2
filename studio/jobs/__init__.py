"""Everything that Whetstone does: settings in, events out, a plain result back.

A job's module is imported on first use, so that torch loads on the thread that runs the job.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from studio.jobs.chatting import Chat
    from studio.jobs.evaluation import evaluate
    from studio.jobs.exporting import export
    from studio.jobs.inspection import inspect_data
    from studio.jobs.merging import merge
    from studio.jobs.planning import plan
    from studio.jobs.pruning import prune
    from studio.jobs.training import resume, train

_MODULES = {
    "Chat": "chatting",
    "evaluate": "evaluation",
    "export": "exporting",
    "inspect_data": "inspection",
    "merge": "merging",
    "plan": "planning",
    "prune": "pruning",
    "resume": "training",
    "train": "training",
}
__all__ = ["Chat", "evaluate", "export", "inspect_data", "merge", "plan", "prune", "resume", "train"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
