"""FP8 linear layers. ``zeroshard.fp8`` has the public names.

May import: ``_bridge``, ``_executors``, ``_params``.
"""
