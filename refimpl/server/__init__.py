"""`kvflash serve`: the OpenAI and Anthropic APIs over `refimpl.serving`. Start at `app.py`."""
