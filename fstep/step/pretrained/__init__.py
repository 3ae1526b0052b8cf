"""Weights from and to safetensors files, a tensor at a time."""
