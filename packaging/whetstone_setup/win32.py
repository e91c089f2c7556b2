"""The calls into Windows that the standard library lacks."""

import ctypes
import sys
import uuid
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_ushort, c_void_p, c_wchar_p
from pathlib import Path
from typing import Any

_SHELL_LINK = "00021401-0000-0000-c000-000000000046"
_I_SHELL_LINK = "000214f9-0000-0000-c000-000000000046"
_I_PROPERTY_STORE = "886d8eeb-8cf2-4446-8d02-cdba1dbdcf99"
_I_PERSIST_FILE = "0000010b-0000-0000-c000-000000000046"
_APP_ID_KEY = uuid.UUID("9f4c2855-9f79-4b39-a8d0-e1d42de1d5f3").bytes_le + (5).to_bytes(4, "little")
# Each method's place in its interface's table.
_QUERY_INTERFACE, _RELEASE = 0, 2
_SET_WORKING_DIRECTORY, _SET_ARGUMENTS, _SET_ICON_LOCATION, _SET_PATH = 9, 11, 17, 20
_SET_VALUE, _COMMIT = 6, 7
_SAVE = 6
_IN_PROCESS = 1
_VT_LPWSTR = 31
_CSIDL_PROGRAMS, _CSIDL_DESKTOPDIRECTORY = 2, 16
_HWND_BROADCAST, _WM_SETTINGCHANGE, _SMTO_ABORTIFHUNG = 0xFFFF, 0x1A, 2
_MB_ICONERROR = 0x10

if sys.platform == "win32":
    _windll, _oledll = ctypes.windll, ctypes.oledll
    _Method, _HRESULT = ctypes.WINFUNCTYPE, ctypes.HRESULT
else:
    _windll: Any = None
    _oledll: Any = None
    _Method: Any = None
    _HRESULT: Any = None


class _PropVariant(ctypes.Structure):
    _fields_ = (("kind", c_ushort), ("reserved", c_ushort * 3), ("text", c_wchar_p), ("rest", c_void_p))


def _guid(text: str) -> ctypes.c_char_p:
    return ctypes.c_char_p(uuid.UUID(text).bytes_le)


def _call(this: c_void_p, place: int, *arguments: Any) -> None:
    """Calls a COM method. ctypes raises OSError if it fails."""
    table = ctypes.cast(this, POINTER(POINTER(c_void_p))).contents
    method = _Method(_HRESULT, c_void_p, *map(type, arguments))(table[place])
    method(this, *arguments)


def write_shortcut(path: Path, program: Path, arguments: str, icon: Path, app_id: str) -> None:
    link, store, file = c_void_p(), c_void_p(), c_void_p()
    _windll.ole32.CoInitialize(None)
    try:
        _oledll.ole32.CoCreateInstance(
            _guid(_SHELL_LINK), None, _IN_PROCESS, _guid(_I_SHELL_LINK), byref(link)
        )
        _call(link, _SET_PATH, c_wchar_p(str(program)))
        _call(link, _SET_ARGUMENTS, c_wchar_p(arguments))
        _call(link, _SET_WORKING_DIRECTORY, c_wchar_p(str(Path.home())))
        _call(link, _SET_ICON_LOCATION, c_wchar_p(str(icon)), c_int(0))
        _call(link, _QUERY_INTERFACE, _guid(_I_PROPERTY_STORE), ctypes.pointer(store))
        value = _PropVariant(kind=_VT_LPWSTR, text=app_id)
        _call(store, _SET_VALUE, ctypes.c_char_p(_APP_ID_KEY), ctypes.pointer(value))
        _call(store, _COMMIT)
        _call(link, _QUERY_INTERFACE, _guid(_I_PERSIST_FILE), ctypes.pointer(file))
        _call(file, _SAVE, c_wchar_p(str(path)), c_int(True))
    finally:
        for interface in filter(None, (file, store, link)):
            _call(interface, _RELEASE)
        _windll.ole32.CoUninitialize()


def _known_folder(csidl: int) -> Path:
    path = ctypes.create_unicode_buffer(260)
    _oledll.shell32.SHGetFolderPathW(None, csidl, None, 0, path)
    return Path(path.value)


def start_menu() -> Path:
    return _known_folder(_CSIDL_PROGRAMS)


def desktop() -> Path:
    return _known_folder(_CSIDL_DESKTOPDIRECTORY)


def announce_environment() -> None:
    """Explorer then reads the PATH again, and hands it to each new terminal."""
    _windll.user32.SendMessageTimeoutW(
        c_void_p(_HWND_BROADCAST),
        c_uint(_WM_SETTINGCHANGE),
        c_size_t(0),
        c_wchar_p("Environment"),
        c_uint(_SMTO_ABORTIFHUNG),
        c_uint(2000),
        None,
    )


def prepare_window(app_id: str) -> None:
    """Without these, the window is blurred on a dense screen, and the taskbar shows Python's icon."""
    _windll.user32.SetProcessDPIAware()
    _windll.shell32.SetCurrentProcessExplicitAppUserModelID(app_id)


def show_error(title: str, text: str) -> None:
    _windll.user32.MessageBoxW(None, text, title, _MB_ICONERROR)
