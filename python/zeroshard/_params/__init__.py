"""A parameter and its gradient as a script sees them, from construction on.

May import: ``_bridge``, ``_cpu``, ``_executors``, ``_ranks``.
"""
