"""Many requests over one model: setting up an engine, conversations and the prefix cache."""
