"""What only PyTorch knows of a checkpoint. Rust writes and reads the files.

May import: ``_bridge``, ``_optim``.
"""
