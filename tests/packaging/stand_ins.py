"""Stand-ins for Windows' registry and Start menu. On Windows they keep the tests out of the user's own."""

import contextlib
from types import SimpleNamespace

from whetstone_setup import win32, windows

THEIR_PATH = r"%USERPROFILE%\tools;C:\Program Files\Git\cmd;"


class Registry(dict):
    """winreg, for one user."""

    HKEY_CURRENT_USER = HKEY_LOCAL_MACHINE = None
    REG_SZ, REG_EXPAND_SZ, REG_DWORD = 1, 2, 4

    def OpenKey(self, _, name):
        return contextlib.nullcontext(self.get(name, {}))

    def CreateKey(self, _, name):
        return contextlib.nullcontext(self.setdefault(name, {}))

    def DeleteKey(self, _, name):
        del self[name]

    def QueryValueEx(self, key, name):
        if name not in key:
            raise FileNotFoundError(name)
        return key[name]

    def SetValueEx(self, key, name, _, kind, value):
        key[name] = (value, kind)


def stand_in_for_windows(patch, menu):
    found = SimpleNamespace(registry=Registry(Environment={"Path": (THEIR_PATH, 2)}), menu=menu, told=[])
    menu.mkdir(exist_ok=True)
    patch(windows, "_registry", lambda: found.registry)
    patch(win32, "start_menu", lambda: menu)
    patch(win32, "desktop", lambda: menu.with_name("desktop"))
    patch(win32, "announce_environment", lambda: found.told.append(True))
    patch(
        win32,
        "write_shortcut",
        lambda path, *fields: path.write_text("\n".join(map(str, fields)), "utf-16-le"),
    )
    return found
