//! ZeRO training for Burn modules.
