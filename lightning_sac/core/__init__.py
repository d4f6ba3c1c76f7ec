"""Plain types and helpers that every other part uses."""
