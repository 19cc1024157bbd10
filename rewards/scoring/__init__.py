"""From evidence to scores: prompts, letter distributions and the tournament."""
