"""The link and the spool, through which an actor's steps reach the learner."""
