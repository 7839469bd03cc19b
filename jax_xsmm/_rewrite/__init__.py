"""What works on traced programs."""
