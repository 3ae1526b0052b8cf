"""Where metrics go: wandb, TensorBoard, JSON Lines and the console, behind one interface."""
