"""The folder that `torchguard run` puts on PYTHONPATH. It must hold nothing but sitecustomize."""
