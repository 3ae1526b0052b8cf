"""From a Python function to a graph of ATen operations, with nothing silently frozen."""
