"""The Strategy, the Precision plugin and their names. Only this package imports Lightning."""
