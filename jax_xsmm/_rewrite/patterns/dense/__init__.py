"""Products in any spelling, with their epilogues."""
