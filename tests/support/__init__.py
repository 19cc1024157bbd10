"""Fakes, tiny models and rigs that the tests share."""
