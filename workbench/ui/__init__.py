"""The widgets. See docs/widgets.md."""
