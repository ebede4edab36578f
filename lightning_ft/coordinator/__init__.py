"""The key-value stores in which views are decided."""
