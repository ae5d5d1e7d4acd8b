"""Other ways to compute a valid call: in tiles, or on the CPU."""
