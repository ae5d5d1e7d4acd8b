"""Reading the program: its objects, models, source and autograd graphs. Nothing here runs its code."""
