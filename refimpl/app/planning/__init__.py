"""What a model and its cache will take, worked out from a config before anything is loaded."""
