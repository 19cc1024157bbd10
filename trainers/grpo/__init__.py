"""The group reward under TRL's trainers."""
