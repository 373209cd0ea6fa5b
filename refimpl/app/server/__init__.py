"""`kvflash serve`: the OpenAI and Anthropic APIs over `refimpl.app.serving`. Start at `app.py`."""
