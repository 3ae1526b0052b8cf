"""The step: binding a model, taking gradients, and committing an update."""
