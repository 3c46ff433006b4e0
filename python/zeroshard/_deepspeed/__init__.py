"""What libraries and scripts use of DeepSpeed beyond the engine, and standing in for it.

May import: ``_bridge``, ``_checkpoint``, ``_engine``, ``_optim``, ``_params``, ``_ranks``.
"""
