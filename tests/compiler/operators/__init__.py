"""Many operators through a compiled step, against plain autograd: `make test-operators`."""
