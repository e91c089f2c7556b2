"""The fake quantizer, under the name that docs/api.md promises."""

from studio.engine.model.fake_quantizer import FakeQuantizer

__all__ = ["FakeQuantizer"]
