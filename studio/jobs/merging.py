"""Merges models or adapters that share a base."""

from collections.abc import Sequence
from itertools import pairwise

from studio import files
from studio.config.compress import MergeConfig
from studio.engine.compress import merger, merging
from studio.engine.evaluate.seen_rows import hand_on
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs.outputs import new_model_folder, resolve_for
from studio.models.lineage import base_of
from studio.models.lookup import parent_of
from studio.models.trained import TrainedModel
from studio.models.trust import Trust
from studio.results.compress import MergeResult
from studio.results.export import METADATA


def merge(config: MergeConfig, monitor: Monitor | None = None) -> MergeResult:
    """Writes the merged model into `config.out`."""
    monitor = monitor or Monitor()
    out = new_model_folder(config.out)
    trust = config.trust_remote_code
    models = [resolve_for("sources", name, monitor, trust=trust) for name in config.sources]
    if not config.base:
        _require_one_base([model for model in models if model.adapter], monitor)
    base = None
    if merging.needs_base(config) and config.base:
        base = resolve_for("base", config.base, monitor, trust=trust)
    elif merging.needs_base(config):
        base = _shared_base(config, models, monitor)
    if base:
        monitor.log(f"Changes are measured from {base.name}.")
    with files.new_folder(out) as folder:
        hand_on([*models, base] if base else models, folder, monitor)
        return merger.merge_models(config.changed({"out": str(out)}), models, base, folder, monitor)


def _require_one_base(adapters: Sequence[TrainedModel], monitor: Monitor) -> None:
    for first, other in pairwise(adapters):
        # Each run has its own copy of a base that came from another run.
        if first.bare().pin(monitor).fingerprint != other.bare().pin(monitor).fingerprint:
            raise StudioError(
                f"{first.name} was tuned from {first.source.name}, and {other.name} from {other.source.name}.",
                "Merge adapters of one base, or name the model that both come from (--base).",
                field="base",
            )


def _shared_base(config: MergeConfig, models: Sequence[TrainedModel], monitor: Monitor) -> TrainedModel:
    bases = list(filter(None, (_tuned_from(model, monitor) for model in models)))
    if len({base.pin(monitor).fingerprint for base in bases}) != 1:
        raise StudioError(
            f"This {config.method} merge works on each model's change from a base, and these models "
            f"{'name different ones' if bases else 'name none'}.",
            "Name the model that they were tuned from (--base).",
            field="base",
        )
    return bases[0]


def _tuned_from(model: TrainedModel, monitor: Monitor) -> TrainedModel | None:
    if model.adapter:
        return model.bare()
    if model.parent and not (model.folder / METADATA).is_file():  # An export names its whole base.
        return parent_of(model, monitor)
    name = base_of(model.name)
    return resolve_for("base", name, monitor, trust=model.trust is Trust.YES) if name else None
