"""Splitting a data set among clients, and the clients among ranks."""
