"""The stock Inductor back end, and the settings with which the others use Inductor."""
