"""The optimizer and the schedule as a script sees them, and foreign optimizers.

May import: ``_bridge``, ``_executors``, ``_params``, ``_ranks``.
"""
