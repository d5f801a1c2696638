"""How work is run: sizes, chunks, devices, kernels, derivatives and progress. Nothing here knows an algorithm."""
