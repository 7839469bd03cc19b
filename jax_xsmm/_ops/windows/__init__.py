"""Windows that slide over images, as convolutions and pools have them."""
