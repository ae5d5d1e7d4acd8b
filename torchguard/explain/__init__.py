"""Messages. Nothing here runs for a call that passes."""
