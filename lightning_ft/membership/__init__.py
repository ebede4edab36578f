"""Who takes part in each step: views, the rule that picks the next one, and rounds that survive a change of view."""
