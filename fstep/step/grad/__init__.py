"""The stages that take gradients: of one microbatch, and of a whole batch."""
