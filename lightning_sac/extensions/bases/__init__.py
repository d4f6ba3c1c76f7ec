"""A base policy that the actor only corrects: the user's own, or a model of whoever made the logs."""
