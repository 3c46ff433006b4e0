"""Process groups, the link between the ranks, and their failures.

May import: ``_bridge``.
"""
