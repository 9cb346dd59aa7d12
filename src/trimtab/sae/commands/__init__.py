"""`trimtab features`."""
