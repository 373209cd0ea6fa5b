"""Is a policy any good? `recall` runs the model to find out; `record` and `replay` estimate it in seconds."""
