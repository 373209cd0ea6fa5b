"""Measurements. Each benchmark is a module with `add_arguments(parser)` and `run(args)`."""
