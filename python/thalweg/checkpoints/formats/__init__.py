"""Reads each kind of checkpoint. These modules are shared within the package, and are not for users."""
