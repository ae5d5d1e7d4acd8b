"""The `torchguard` command."""
