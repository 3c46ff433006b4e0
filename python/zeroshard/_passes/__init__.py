"""What forward and backward tell the schedule.

May import: ``_bridge``, ``_executors``, ``_params``, ``_ranks``.
"""
