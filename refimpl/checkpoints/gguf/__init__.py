"""Reading GGUF, the single-file container of llama.cpp, as if it were the checkpoint that it was converted from."""
