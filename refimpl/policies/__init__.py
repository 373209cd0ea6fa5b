"""Policies give each chunk a score. They never move one. Start at `policy.py`."""
