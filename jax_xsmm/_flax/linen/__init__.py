"""The linen layers. linen names variables after a module's class, so each class has the name of Flax's own."""
