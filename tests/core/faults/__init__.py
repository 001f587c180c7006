"""A seeded simulation of the Controller in a shell where everything goes wrong."""
