"""Models that run in this process, on a tree of shared prefixes."""
