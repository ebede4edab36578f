"""What a replica of several workers needs of Lightning and torch, besides what any replica does."""
