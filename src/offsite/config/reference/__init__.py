"""What the keys mean, for editors and for the manual."""
