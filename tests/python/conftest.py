"""The tests run on the installed package, on the device that --device names."""

import os
import tempfile

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])


def pytest_configure(config):
    if "KERNJIT_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["KERNJIT_CACHE_DIR"] = cache.name


@pytest.fixture
def device(request):
    """Also the name of the target."""
    torch.manual_seed(0)
    return request.config.getoption("--device")


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs --device cuda")
    return device


@pytest.fixture
def cpu(device):
    """For tests of the cpu target alone: a GPU host may lack LLVM."""
    if device != "cpu":
        pytest.skip("needs --device cpu")


@pytest.fixture
def no_warm_up(monkeypatch):
    """On a GPU a model would load its kernels for any number of tokens, and hide what a manifest lacks."""
    monkeypatch.setattr("kernjit.transformers._kernels.Kernels.warm_up", lambda *_: None)
