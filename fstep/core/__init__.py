"""State, flow, metrics and tree helpers: what every other layer is written in."""
