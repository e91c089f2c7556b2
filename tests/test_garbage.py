import gc
import sys

import pytest

from studio import garbage


@pytest.mark.parametrize(
    ("owns_process", "has_torch", "freezes"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_only_a_commands_import_of_torch_is_frozen(owns_process, has_torch, freezes, monkeypatch):
    calls = []
    monkeypatch.setattr(garbage, "owns_process", owns_process)
    monkeypatch.setattr(garbage, "sys", type(sys)("sys"))
    garbage.sys.modules = {"torch": None} if has_torch else {}
    monkeypatch.setattr(gc, "isenabled", lambda: True)
    for name in ("disable", "freeze", "enable"):
        monkeypatch.setattr(gc, name, lambda name=name: calls.append(name))
    with garbage.lasting_imports():
        pass
    assert calls == (["disable", "freeze", "enable"] if freezes else [])
