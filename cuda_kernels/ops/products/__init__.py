"""The matrix products behind `linear` and `mix_experts`."""
