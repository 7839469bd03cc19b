"""What a value is. It knows no layer."""
