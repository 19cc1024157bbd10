"""Clients of `verifier-rl serve`, each a file that stands alone, for trainers that cannot install this package."""
