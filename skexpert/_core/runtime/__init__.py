"""Execution context: threads, cancellation, progress and optional dependencies."""
