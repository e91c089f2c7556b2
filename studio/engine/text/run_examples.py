"""The examples of the run that made a model: those that it kept, or else its data, if that is still the same."""

from contextlib import suppress

from studio.config import DataConfig
from studio.engine.text import kept
from studio.engine.text.corpus import prepare
from studio.engine.text.encoder import Encoder
from studio.engine.text.kept import Kept
from studio.errors import StudioError
from studio.events import Log, Monitor
from studio.models.lineage import is_same_data
from studio.models.seen import SeenRows
from studio.models.trained import TrainedModel
from studio.runs.folder import CONFIG

ALL_TOKENS = 2**62


def run_examples(
    model: TrainedModel, encoder: Encoder, monitor: Monitor, *, training_tokens: int = 0
) -> Kept:
    """`training_tokens` is how much of the training data is wanted, which may be more than the run kept."""
    assert model.run
    folder = model.run.examples
    if not kept.is_whole(folder):
        try:
            found = _from_data(model, encoder, monitor)
        except StudioError as error:
            raise StudioError(
                f"{folder} is {'damaged' if folder.exists() else 'missing'}, and cannot be made again. {error.cause}",
                f"Put the data back as it was, set data.path in {model.run.path / CONFIG} to where it is now, "
                "or give new examples with --data.",
                field="data.path",
            ) from None
        if not folder.exists() or (folder / kept.TRAINED_ON).exists():  # Otherwise it is someone else's.
            with suppress(OSError, StudioError):  # A run can be read from a folder that cannot be written.
                kept.write(found, folder, monitor)
        return found
    sample = kept.read(folder, encoder)
    if kept.SAMPLE_TOKENS <= sample.train.lengths.sum() < training_tokens:
        try:
            return _from_data(model, encoder, monitor)
        except StudioError as error:
            monitor.warn(f"Only the sample that the run kept of its data is used. {error.cause}")
    return sample


def split_again(model: TrainedModel, data: DataConfig, encoder: Encoder, monitor: Monitor) -> Kept | None:
    """The run's own split, if `data` is its data. Another would score examples that were trained on."""
    is_read_otherwise = data.columns or data.unfold is not None or data.where is not None
    if not model.run or is_read_otherwise or not is_same_data(data, model.run.config().data):
        return None
    try:
        return _from_data(model, encoder, monitor)
    except StudioError:
        monitor.warn("The data has changed since the run, so examples that it trained on may be scored.")
        return None


def _from_data(model: TrainedModel, encoder: Encoder, monitor: Monitor) -> Kept:
    assert model.run
    config = model.run.config()
    thinking = config.data.thinking if model.thinking else None
    encoder = Encoder(encoder.tokenizer, config.data.max_length, config.data.train_on, thinking)
    # The run's log already says what was left out of the data.
    quiet = monitor.relay(lambda event: None if isinstance(event, Log) else monitor.emit(event))
    seen = SeenRows.read(model.run.inherited_rows)
    split = prepare(
        config.data,
        encoder,
        quiet,
        pairs=config.objective.uses_pairs,
        seed=config.split_seed,
        seen=seen,
        earlier=model.task,
    )
    if split.fingerprint != model.data_fingerprint:
        raise StudioError("The data has changed since the run.")
    return kept.choose(split, config.split_seed)
