"""Policies that give the actions of several steps at once."""
