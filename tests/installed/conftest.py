"""These tests install build/, move the result, and use it as another project would."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def pytest_addoption(parser):
    parser.addoption("--target", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--full", action="store_true", help="compare 1,024 tokens with bf16's")


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs a command in a folder that the tests share, and returns its output. Keywords are variables."""
    folder = tmp_path_factory.mktemp("work")

    def run(*command, stdin="", fails=False, **variables):
        environment = {**os.environ, "KERNJIT_CACHE_DIR": "cache", **variables}
        done = subprocess.run(
            command, input=stdin, cwd=folder, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == int(fails), done.stdout + done.stderr
        return done.stderr if fails else done.stdout

    return run


@pytest.fixture(scope="session")
def prefix(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="session")
def examples(run, prefix):
    """The folder of the C++ examples' programs."""
    folder = prefix.parent / "examples"
    run("cmake", "-S", ROOT / "examples", "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder)
    return folder
