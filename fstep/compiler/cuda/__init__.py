"""A donating step as one CUDA graph."""
