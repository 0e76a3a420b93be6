"""Watches ONNX Runtime: each run's outputs are checked, and a suspect run is replayed node by node."""

from whynan._onnxruntime.hooks import attach

__all__ = ["attach"]
