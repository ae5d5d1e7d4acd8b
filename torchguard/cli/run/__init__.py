"""`torchguard run`: the command, and what it does in each guarded process."""
