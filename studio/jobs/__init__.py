"""Everything that Whetstone does: settings in, events out, a plain result back.

Each is a function here, and a name in `job.KINDS`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from studio.jobs.job import KINDS, function

if TYPE_CHECKING:
    from studio.jobs.chatting import Chat
    from studio.jobs.evaluation import evaluate, judge
    from studio.jobs.exporting import export
    from studio.jobs.finding import find_models
    from studio.jobs.inspection import inspect_data
    from studio.jobs.merging import merge
    from studio.jobs.planning import plan
    from studio.jobs.predicting import predict
    from studio.jobs.pruning import prune
    from studio.jobs.serving import serve
    from studio.jobs.synthesizing import plan_synthesis, synthesize
    from studio.jobs.training import resume, train

__all__ = [
    "Chat",
    "evaluate",
    "export",
    "find_models",
    "inspect_data",
    "judge",
    "merge",
    "plan",
    "plan_synthesis",
    "predict",
    "prune",
    "resume",
    "serve",
    "synthesize",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "Chat":
        return import_module(f"{__name__}.chatting").Chat
    if name not in KINDS:
        raise AttributeError(name)
    return function(name)
