"""How much memory a graph needs, and recomputing activations so that it needs less."""
