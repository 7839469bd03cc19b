"""The recurrence of a selective state-space layer, such as Mamba's."""
