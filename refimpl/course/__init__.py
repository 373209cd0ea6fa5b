"""What the lessons in `tutorials/` share: small models, pictures, and the exercises' checks."""
