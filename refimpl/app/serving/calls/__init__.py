"""Tool calls: how each family writes them, and reading them as they are written."""
