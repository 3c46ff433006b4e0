"""``initialize``, and the engine that it returns.

May import: ``_bridge``, ``_checkpoint``, ``_cpu``, ``_executors``, ``_fp8``, ``_optim``,
``_params``, ``_passes``, ``_ranks``.
"""
