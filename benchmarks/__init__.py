"""Speed, waits and memory: `make bench`. docs/cost.md has the method and the current figures."""
