"""Transformers' language models on kernjit's kernels."""

from ._convert import Report
from ._load import from_pretrained, manifest

__all__ = ["Report", "from_pretrained", "manifest"]
