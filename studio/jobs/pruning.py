"""Prunes a model in one pass."""

from studio import files
from studio.config.compress import PruneConfig
from studio.engine import hardware
from studio.engine.compress import oneshot
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs.outputs import absolute, new_model_folder, resolve_for
from studio.results.compress import PruneResult
from studio.runs.folder import RunFolder


def prune(config: PruneConfig, monitor: Monitor | None = None) -> PruneResult:
    """Writes the pruned model, and with data a run file for each way to recover it, into `config.out`."""
    monitor = monitor or Monitor()
    out = new_model_folder(config.out)
    run_dir = resolve_for("source", config.source, monitor, weights=False).run_dir
    changes: dict[str, object] = {"out": str(out), "source": absolute(config.source)}
    if config.data:
        changes["data"] = absolute(config.data)
    config = config.changed(changes)
    data = config.data_config(RunFolder(run_dir).config().data if run_dir else None)
    source = resolve_for("source", config.source, monitor)
    try:
        with files.new_folder(out) as folder:
            result = oneshot.prune(config, data, source, folder, monitor)
            if data:
                result.recovery(distill=False).save(folder / "recover-sft.toml")
                result.recovery(distill=True).save(folder / "recover-distill.toml")
    except (RuntimeError, MemoryError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise StudioError(
            "Pruning ran out of memory.",
            "Use fewer calibration tokens, wanda instead of sparsegpt, or the CPU.",
            field="calibration_tokens",
        ) from None
    finally:
        hardware.release_memory()
    return result
