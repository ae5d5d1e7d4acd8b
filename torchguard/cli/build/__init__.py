"""`torchguard build`."""
