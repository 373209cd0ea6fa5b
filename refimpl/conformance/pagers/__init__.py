"""Checks of another engine's pager against the paging rules, live or from a trace."""
