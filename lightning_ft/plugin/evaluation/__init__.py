"""Lightning's validation, test and prediction loops, on the live members."""
