"""A parameter as a script sees it, from its construction on.

May import: ``_bridge``, ``_cpu``, ``_executors``, ``_ranks``.
"""
