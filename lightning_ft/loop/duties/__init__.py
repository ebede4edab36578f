"""Rank zero's duties, in a form that another replica can take over at any round."""
