"""The strategies that spread a step over the ranks of a mesh."""
