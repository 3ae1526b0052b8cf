"""Looking into a step: why it went wrong, and what its parts cost."""
