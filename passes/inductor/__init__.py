"""Drives Inductor, and pins its settings and its code generation."""
