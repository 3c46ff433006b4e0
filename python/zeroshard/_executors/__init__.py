"""The host and the torch executor, behind one interface.

May import: ``_bridge``, ``_cpu``, ``_ranks``.
"""
