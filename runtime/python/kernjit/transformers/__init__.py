"""Transformers' language models on kernjit's kernels."""

from ._config import KernjitConfig
from ._load import from_pretrained, manifest
from ._report import Report

__all__ = ["KernjitConfig", "Report", "from_pretrained", "manifest"]
