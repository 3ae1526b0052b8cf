"""The back end for CUDA: Inductor's kernels for the model, and fstep's own for the update."""
