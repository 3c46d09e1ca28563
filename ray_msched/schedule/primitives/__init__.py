"""The steps of a schedule. Each checks that it is legal before it changes the state."""
