"""Counting a simulated kernel's memory traffic, and finding its races."""
