"""One file per model family, and the loader. Start at `llama.py`."""
