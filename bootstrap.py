"""Runs Whetstone from this checkout. The first call sets up .venv with the pinned packages.

python3 bootstrap.py                       the window
python3 bootstrap.py demo                  the sample run (or any other whetstone command)
python3 bootstrap.py test [pytest args]    the tests
python3 bootstrap.py --torch cpu demo      override the build of torch, and remember that
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Whetstone needs Python 3.11 or newer. The installers bring their own: see docs/install.md.")
    root = Path(__file__).resolve().parent
    sys.path.insert(0, str(root / "packaging"))
    from whetstone_setup import checkout

    sys.exit(checkout.main(root, sys.argv[1:]))
