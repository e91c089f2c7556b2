"""Which launches go through Triton's own search. `test_gpu.py` runs real kernels."""

import pytest
import torch

from studio.engine.launcher import Launcher


class Kernel:
    """Stands for a Triton function, and for each form that it compiles."""

    arg_names = ("x", "eps", "width", "block")

    def __init__(self):
        self.launches = []
        self.forms = []

    def __getitem__(self, grid):
        def launch(*args, **options):
            self.launches.append((grid, args))
            self.forms.append(Kernel())
            return self.forms[-1]

        return launch


def test_a_second_launch_goes_straight_to_the_compiled_form():
    kernel = Kernel()
    launcher = Launcher(kernel)
    first, second = torch.zeros(8), torch.zeros(12)
    launcher[(2,)](first, 0.5, block=16, width=4, num_warps=2)
    launcher[(3, 5)](second, 0.5, block=16, width=4, num_warps=2)
    [form] = kernel.forms
    assert form.launches == [((3, 5, 1), (second.data_ptr(), 0.5, 4, 16))]


@pytest.mark.parametrize(
    "change",
    [{"x": torch.zeros(8).half()}, {"x": torch.zeros(9)[1:]}, {"eps": None}, {"width": 5}, {"num_warps": 4}],
    ids=["dtype", "alignment", "absent", "constant", "option"],
)
def test_whatever_could_change_the_compiled_form_is_left_to_triton(change):
    kernel = Kernel()
    launcher = Launcher(kernel)
    usual = {"x": torch.zeros(8), "eps": 0.5, "width": 4, "block": 16, "num_warps": 2}
    for values in (dict(usual), usual | change):
        launcher[(2,)](values.pop("x"), values.pop("eps"), **values)
    assert [form.launches for form in kernel.forms] == [[], []]


def test_on_rocm_every_launch_is_left_to_triton(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    kernel = Kernel()
    launcher = Launcher(kernel)
    for _ in range(2):
        launcher[(2,)](torch.zeros(8), 0.5, block=16, width=4)
    assert len(kernel.launches) == 2


def test_a_kernel_gets_as_many_stages_as_the_card_has_room_for():
    class OutOfResources(Exception):
        pass

    class Large(Kernel):
        def __getitem__(self, grid):
            def launch(*args, num_stages):
                tried.append(num_stages)
                if num_stages > room:
                    raise OutOfResources
                return Kernel()

            return launch

    tried, room = [], 2
    launcher = Launcher(Large())
    for _ in range(2):
        launcher[(2,)](torch.zeros(8), 0.5, 4, 16, num_stages=4)
    assert tried == [4, 3, 2]
    room = 0
    with pytest.raises(OutOfResources):
        launcher[(2,)](torch.zeros(8), 0.5, 5, 16, num_stages=4)
