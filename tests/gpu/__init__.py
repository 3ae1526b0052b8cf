"""Tests on a CUDA device. They also run on the mock, where they check all but the values."""
