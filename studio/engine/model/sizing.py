"""A model's sizes, from its config.json alone.

Every family is counted by the code that will run it: its own class, built on the meta device, where nothing is stored.
This goes on beside training. The meta device is set for one thread only, and no random number is drawn on it.
"""

import functools
import json
import re

from transformers import CONFIG_MAPPING, AutoConfig

from studio.engine import compat
from studio.engine.model import loader
from studio.engine.model.measuring import measure
from studio.errors import StudioError
from studio.models.families import ConfigJson
from studio.models.trained import TrainedModel
from studio.planning.sizes import ModelSizes

_MOST_BLOCKS = 1000


def sizes_of(model: TrainedModel) -> ModelSizes:
    config = loader.load_config(model)
    with loader.explained(model):
        return measure(loader.skeleton_of(config, trusted=model.trust.allows(model.source.folder)))


def sizes_of_config(values: ConfigJson) -> ModelSizes:
    """For a config.json of a class that transformers has. Whatever else it names, no other code runs."""
    return _sizes_of_json(json.dumps(values))


@functools.lru_cache(maxsize=64)
def _sizes_of_json(text: str) -> ModelSizes:
    values = json.loads(text)
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        if values.get("auto_map"):
            cause = "It brings Python code of its own, so it can be judged only once you allow that to run."
            raise StudioError(cause, field="trust_remote_code")
        raise StudioError(f"This version of transformers does not know {model_type!s:.40} models.")
    # Building takes time for each block, and cannot be cancelled.
    depths = re.findall(r'"\w*(?:layers?|depth|blocks)": (\d+)', text)
    if max(map(int, depths), default=0) > _MOST_BLOCKS:
        raise StudioError("Its config.json names more blocks than any model has.")
    try:
        config = AutoConfig.for_model(**values)
        compat.use_builtin_kernels(config)
        return measure(loader.skeleton_of(config, trusted=False))
    except Exception:  # A bad config surfaces as whatever the code that reads it happens to raise.
        raise StudioError("Its config.json does not describe a model that writes text.") from None
