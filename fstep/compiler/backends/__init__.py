"""The back ends, each of which turns a captured graph into something to call."""
