"""What every check returns: a verdict, findings and measurements."""
