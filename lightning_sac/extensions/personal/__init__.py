"""A policy for each client, with shared weights and a small part of its own."""
