"""Speculative decoding: guess several tokens, and verify them in one pass. Start at `speculator.py`."""
