"""Checkpoints. Rust writes and reads them; this package adds what only PyTorch knows."""

from .calls import CheckpointCalls

__all__ = ["CheckpointCalls"]
