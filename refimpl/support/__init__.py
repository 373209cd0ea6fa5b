"""Plumbing that every layer uses: errors, Ctrl-C, memory sizes, files and the terminal."""
