"""One module per protocol, which parses requests and formats responses."""
