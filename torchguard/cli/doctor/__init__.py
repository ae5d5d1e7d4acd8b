"""`torchguard doctor`."""
