"""The capacity simulator behind `reasoning-core simulate`."""
