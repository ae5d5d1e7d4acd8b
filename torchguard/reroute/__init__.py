"""The table of known bugs, and the fallbacks: splits, tiles, copies and the CPU."""
