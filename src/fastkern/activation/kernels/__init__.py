"""Device code. Importing any of it imports Triton."""
