"""Results as tables, plots and web pages."""
