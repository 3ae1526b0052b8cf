"""State to and from disk. The only layer that knows Orbax."""
