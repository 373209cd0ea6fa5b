"""Where keys, values and recurrent state live. Start at `page_table.py`, which is integers only."""
