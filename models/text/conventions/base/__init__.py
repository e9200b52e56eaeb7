"""What the conventions share. Each of them is a file in the folder above."""
