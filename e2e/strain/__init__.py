"""Puts a node in a real cgroup under more work than it has memory or time for."""
