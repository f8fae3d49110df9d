"""Starts the kernjit program that the wheel holds."""

import os
import sys
from pathlib import Path

from . import _native, _nvrtc


def main() -> None:
    program = Path(_native.__file__).with_name("bin") / "kernjit"
    folders = [os.environ.get("LD_LIBRARY_PATH"), *(str(library.parent) for library in _nvrtc.libraries())]
    environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(filter(None, folders))}
    os.execve(program, ["kernjit", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
