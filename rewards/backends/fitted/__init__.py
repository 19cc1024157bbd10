"""Fitted verifiers: a small model's features under a linear head."""
