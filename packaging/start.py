"""The program that every installer runs, from the top of the folder that it carries."""

import sys
from pathlib import Path

from whetstone_setup.main import main
from whetstone_setup.release import Release

if __name__ == "__main__":
    sys.exit(main(Release.read(Path(__file__).resolve().parent), sys.argv[1:]))
