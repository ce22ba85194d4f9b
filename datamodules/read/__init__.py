"""From a file to its frames, and the cache of their pixels."""
