"""What can be done with a run, on whichever screen it is shown."""
