"""A step and the boundary after it, for any model that offers `interfaces.py`. Nothing here knows of Lightning."""
