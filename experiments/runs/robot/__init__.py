"""One SAC run on a robot task."""
