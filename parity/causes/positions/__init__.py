"""Mistakes in RoPE and in counting positions."""
