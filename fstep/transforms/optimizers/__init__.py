"""The optimizers. `base` holds the bookkeeping that they share."""
