"""The plain-torch backend, which defines what the others must compute."""
