"""`from_torch`: any `torch.optim.Optimizer` class as a pure transform."""
