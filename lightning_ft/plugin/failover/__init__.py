"""What rank zero does, in a form that another replica can take over at any round."""
