"""Running an unchanged model on a state's weights, and handling its batches."""
