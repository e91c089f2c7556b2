"""Prunes a model in one pass."""

from studio import files
from studio.config.compress import PruneConfig
from studio.engine import hardware
from studio.engine.compress import oneshot
from studio.engine.evaluate.seen_rows import hand_on
from studio.events import Monitor
from studio.jobs.outputs import absolute, new_model_folder, resolve_for
from studio.results.compress import PruneResult

_LESS_MEMORY = "Use fewer calibration tokens, wanda instead of sparsegpt, or the CPU."


def prune(config: PruneConfig, monitor: Monitor | None = None) -> PruneResult:
    """Writes the pruned model, and with data a run file for each way to recover it, into `config.out`."""
    monitor = monitor or Monitor()
    out = new_model_folder(config.out)
    model = resolve_for("source", config.source, monitor, trust=config.trust_remote_code)
    data = config.data and absolute(config.data)
    config = config.changed({"out": str(out), "source": absolute(config.source), "data": data})
    try:
        with (
            hardware.needing_memory("prune", _LESS_MEMORY, "calibration_tokens"),
            files.new_folder(out) as folder,
        ):
            result = oneshot.prune(config, model, folder, monitor)
            hand_on([model], folder, monitor)
            if result.data:
                result.recovery(distill=False).save(folder / "recover-sft.toml")
                result.recovery(distill=True).save(folder / "recover-distill.toml")
    finally:
        hardware.release_memory()
    return result
