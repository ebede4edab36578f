"""Lightning's training loops, as the engine drives them and is driven by them."""
