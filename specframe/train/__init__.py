"""`specframe train`: the data and the loop. A plugin brings the head and its loss."""
