"""Plumbing: files, the cache on disk, limits, progress and child processes."""
