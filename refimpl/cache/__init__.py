"""All that a model remembers of one text: the paged pool, rings and recurrent state. Start at `model_cache.py`."""
