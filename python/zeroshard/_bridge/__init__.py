"""The binding's side of things: tensors, configs, layouts and logs as they cross it.

May import: nothing.
"""
