"""What a compiled function does at every call: guards, donation and the cache of graphs."""
