"""The checkpoint reader, and one file per model family. Start at `llama.py`."""
