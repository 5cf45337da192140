"""`Index`: codes with ids and details, which can be changed, searched and saved."""
