"""Paging keys and values between the pool and the host. Start at `page_table.py`, which is integers only."""
