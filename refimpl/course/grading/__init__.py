"""Checking a learner's answer, and saying what is wrong with it."""
