"""Any source through the product's own loader, in fp32 on the CPU."""

from dataclasses import replace

import torch

from studio.engine.hardware import CPU
from studio.engine.model import loader
from studio.events import Monitor
from studio.models.lookup import resolve


def loaded(source, *, bits=None, merge=True):
    model = resolve(str(source), Monitor())
    model = replace(model, bits=bits) if bits else model
    if merge or not model.adapter:
        return loader.load(model, CPU, torch.float32, Monitor())
    return loader.load_adapter(loader.load_base(model, CPU, torch.float32, Monitor()), model).eval()
