"""`fstep.compile`: capture, graph passes, donation and the cache of graphs."""
