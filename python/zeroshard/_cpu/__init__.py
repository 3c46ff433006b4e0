"""What only CPUs need: 16-bit matrix products, and a large embedding's gradient.

May import: nothing.
"""
