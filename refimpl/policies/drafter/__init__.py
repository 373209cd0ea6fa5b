"""The `drafter` policy, in which a small model judges the text. Start at `policy.py`."""
