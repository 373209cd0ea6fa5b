"""How numbers are stored in fewer bits."""
