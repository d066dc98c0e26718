"""Results as HTML: what a cell shows for a Run or a Study, and the report file."""
