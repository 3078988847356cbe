"""The plugin: look inside a model, intervene, and assemble what leaks."""
