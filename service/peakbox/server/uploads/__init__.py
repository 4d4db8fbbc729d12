"""Reading of request bodies, and extraction of the image files in them."""
