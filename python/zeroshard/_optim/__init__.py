"""The optimizer and the schedule as a script sees them, and foreign optimizers.

May import: ``_executors``.
"""
