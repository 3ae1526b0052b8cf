"""Getting batches to the step: in a repeatable order, on its device, and in time."""
