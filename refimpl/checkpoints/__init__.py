"""Reading a model's files: its config, weights, tokenizer and chat template."""
