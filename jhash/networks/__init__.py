"""Forward passes of neural networks, and their pretrained weights."""
