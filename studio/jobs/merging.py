"""Merges models or adapters that share a base."""

from collections.abc import Sequence

from studio import files
from studio.config.compress import MergeConfig
from studio.engine.compress import merger, merging
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs.lineage import base_of
from studio.jobs.outputs import new_model_folder, resolve_for
from studio.models import Source
from studio.results.compress import MergeResult


def merge(config: MergeConfig, monitor: Monitor | None = None) -> MergeResult:
    """Writes the merged model into `config.out`."""
    monitor = monitor or Monitor()
    out = new_model_folder(config.out)
    sources = [resolve_for("sources", name, monitor) for name in config.sources]
    if not config.base:
        _require_one_base([source for source in sources if source.adapter_dir])
    base = None
    if merging.needs_base(config):
        base = (
            resolve_for("base", config.base, monitor)
            if config.base
            else _shared_base(config, sources, monitor)
        )
        monitor.log(f"Changes are measured from {base.name}.")
    with files.new_folder(out) as folder:
        return merger.merge_sources(config.changed({"out": str(out)}), sources, base, folder, monitor)


def _place(source: Source) -> tuple[object, ...]:
    return tuple(path.resolve() for path in source.weight_files())


def _require_one_base(adapters: Sequence[Source]) -> None:
    for other in adapters[1:]:
        if _place(other) != _place(adapters[0]):
            raise StudioError(
                f"{adapters[0].name} was tuned from {adapters[0].base}, and {other.name} from {other.base}.",
                "Merge adapters of one base, or name the model that both come from (--base).",
                field="base",
            )


def _shared_base(config: MergeConfig, sources: Sequence[Source], monitor: Monitor) -> Source:
    names = [source.base if source.adapter_dir else base_of(source.name) for source in sources]
    bases = [resolve_for("base", name, monitor) for name in names if name]
    if not bases or len({(_place(base), base.adapter_dir) for base in bases}) > 1:
        raise StudioError(
            f"This {config.method} merge works on each model's change from a base, and these models "
            f"{'name different ones' if bases else 'name none'}.",
            "Name the model that they were tuned from (--base).",
            field="base",
        )
    return bases[0]
