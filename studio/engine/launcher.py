"""Launches Triton kernels with less of the processor's time, which bounds the speed of small models and mixtures."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel apart for addresses that are multiples of this.


class Launcher:
    """Goes above `triton.jit`, and is called as the kernel is. The first argument must be a tensor.

    At each launch Triton works out anew which compiled form the arguments call for. This remembers the form by all
    that can decide it: the device, each tensor's dtype and alignment, and the value of every other argument.

    `num_stages` is the most that a kernel gets. A consumer card has less than half of an H100's shared memory.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[tuple[object, ...], tuple[Any, list[object]]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        if torch.version.hip:  # AMD's compiled forms also depend on the size of each tensor's storage.
            return partial(self._launch_by_triton, grid)
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: tuple[int, ...], *args: Any, **options: object) -> None:
        facts = [args[0].get_device(), *options.items()]
        values = []
        for arg in args:
            if isinstance(arg, Tensor):
                address = arg.data_ptr()
                values.append(address)
                facts.append((arg.dtype, address % _ALIGNMENT))
            else:
                values.append(arg)
                facts.append(arg)
        key = tuple(facts)
        if key in self._compiled:
            compiled, named = self._compiled[key]
            compiled[grid](*values, *named)
        elif compiled := self._launch_by_triton(grid, *args, **options):  # Its interpreter compiles nothing.
            self._compiled[key] = compiled, [options[name] for name in self._kernel.arg_names[len(args) :]]

    def _launch_by_triton(self, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
        while True:
            try:
                return self._kernel[grid](*args, **options)
            except Exception as error:
                # By name, since this is also imported where there is no Triton.
                if type(error).__name__ != "OutOfResources" or options.get("num_stages", 1) == 1:
                    raise
            options["num_stages"] -= 1
