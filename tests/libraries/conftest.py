import os

# Triton's interpreter runs the libraries' real kernels on the CPU. It has to be chosen before they are imported.
os.environ["TRITON_INTERPRET"] = "1"
