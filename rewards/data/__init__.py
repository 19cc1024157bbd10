"""Readers of users' files: tables, solutions, rollouts, video and LeRobot data sets."""
