"""The export formats. A new one is a module with a `Format`, a line here and a name in the settings."""

from studio.engine.export.formats.adapter import PeftAdapter
from studio.engine.export.formats.base import Format
from studio.engine.export.formats.gguf_adapter import GgufAdapter
from studio.engine.export.formats.gguf_model import GgufModel
from studio.engine.export.formats.merged_model import MergedModel

FORMATS: dict[str, type[Format]] = {
    "adapter": PeftAdapter,
    "safetensors": MergedModel,
    "gguf": GgufModel,
    "gguf-adapter": GgufAdapter,
}
