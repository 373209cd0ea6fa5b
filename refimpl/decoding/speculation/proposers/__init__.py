"""Proposers guess the next tokens, for the target to verify in one pass. Start at `proposer.py`."""
